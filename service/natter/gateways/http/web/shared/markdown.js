// A model's Markdown as safe DOM nodes.

import { DOMPurify, Marked } from "../vendor/markdown.js";
import { useLayoutEffect, useRef } from "../vendor/preact.js";
import { announce, html } from "./ui.js";

const escape = (text) => text.replace(/[&<>"]/g, (character) => `&#${character.charCodeAt(0)};`);

const marked = new Marked({
  breaks: true,
  tokenizer: { html() {}, tag() {} }, // HTML stays text
  renderer: {
    // Fetching an image would send its address, and whatever a model was tricked into putting there, with no click.
    image: ({ href, text }) => `<a href="${escape(href)}">${escape(text || href)}</a>`,
    checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
    heading({ tokens, depth }) {
      const tag = `h${depth <= 2 ? 3 : 4}`; // beneath the message's own
      return `<${tag}>${this.parser.parseInline(tokens)}</${tag}>`;
    },
  },
});

const ALLOWED = {
  ALLOWED_TAGS: "a blockquote br code del em h3 h4 hr li ol p pre strong table tbody td th thead tr ul".split(" "),
  ALLOWED_ATTR: ["href", "title", "start", "align"],
  ADD_URI_SAFE_ATTR: ["start", "align"],
  ALLOWED_URI_REGEXP: /^(https?|mailto|tel):/i,
  RETURN_DOM_FRAGMENT: true,
};

const toNodes = (text) => DOMPurify.sanitize(marked.parse(text), ALLOWED);

/** The words without their marks, for a screen reader. */
export const plainText = (text) => toNodes(text).textContent.trim();

export function Markdown({ text }) {
  const box = useRef();
  useLayoutEffect(() => box.current.replaceChildren(decorated(toNodes(text))), [text]);
  return html`<div class="markdown" ref=${box}></div>`;
}

export const copy = (text) =>
  navigator.clipboard.writeText(text).then(
    () => announce("Copied."),
    () => announce("The browser did not allow copying."),
  );

function decorated(nodes) {
  for (const link of nodes.querySelectorAll("a[href]")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
  }
  for (const block of nodes.children) block.dir = block.tagName === "PRE" ? "ltr" : "auto";
  for (const wide of nodes.querySelectorAll("pre, table")) wide.tabIndex = 0; // so that keys can scroll it
  for (const code of nodes.querySelectorAll("pre")) {
    const frame = Object.assign(document.createElement("div"), { className: "code" });
    const button = Object.assign(document.createElement("button"), { textContent: "Copy", ariaLabel: "Copy the code" });
    button.onclick = () => copy(code.textContent).then(() => (button.textContent = "Copied"));
    button.onblur = () => (button.textContent = "Copy");
    code.replaceWith(frame);
    frame.append(button, code);
  }
  return nodes;
}
