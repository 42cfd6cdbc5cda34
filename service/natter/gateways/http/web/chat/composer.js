// Where a message is written.

import { Button, Icon, Problem, html, useAction } from "../shared/ui.js";
import { useEffect, useLayoutEffect, useRef, useState } from "../vendor/preact.js";
import { ACCEPTED, prepare } from "./files.js";

const MAX_FILES = 8;
const hasKeyboard = matchMedia("(pointer: fine)").matches;
let hasOpened = false;

/** A phone's keyboard would cover the answer, so there the focus goes to the conversation. */
export const restFocus = () => document.getElementById(hasKeyboard ? "text" : "scroller")?.focus();

export function Composer({ chat, onSent }) {
  const [text, setText] = useState(chat.draft);
  const [files, setFiles] = useState([]);
  const [box, picker] = [useRef(), useRef()];
  const [writing, stopping] = [useAction(), useAction()];
  const { thread } = chat;

  function write(value) {
    setText(value);
    if (chat.thread === thread) chat.draft = value;
  }

  const attach = (chosen) =>
    writing.run(async () => {
      if (files.length + chosen.length > MAX_FILES) throw new Error(`A message takes up to ${MAX_FILES} files.`);
      setFiles([...files, ...(await Promise.all(chosen.map(prepare)))]);
    });

  function detach(gone) {
    for (const { preview } of gone) URL.revokeObjectURL(preview);
    setFiles(files.filter((file) => !gone.includes(file)));
  }

  function submit(event) {
    event.preventDefault();
    const written = box.current.value;
    if (!written.trim() && files.length === 0) return;
    writing.run(async () => {
      await chat.send(written.trim().toWellFormed(), files);
      write(box.current?.value.replace(written, "") ?? ""); // more may have been typed during an upload
      detach(files);
      onSent();
    });
  }

  function stop() {
    if (chat.isBusy) stopping.run(() => chat.command({ type: "abort" }));
    restFocus();
  }

  useLayoutEffect(() => {
    // Before the first tap, a phone would draw a focus ring around the whole conversation.
    if (hasKeyboard || hasOpened) restFocus();
    hasOpened = true;
  }, []);
  useLayoutEffect(() => {
    box.current.style.height = "auto";
    box.current.style.height = `${box.current.scrollHeight}px`;
  }, [text]);
  useEffect(() => {
    const options = new AbortController();
    const on = (type, listener) => document.addEventListener(type, listener, { signal: options.signal });
    on("keydown", ({ key, isComposing, repeat, target }) => {
      if (key === "Escape" && !isComposing && !repeat && !document.querySelector("dialog[open]") && !target.closest(".log form")) stop();
    });
    on("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
    on("drop", (event) => takeFiles(event, event.dataTransfer));
    return () => options.abort();
  }, [files]);

  function takeFiles(event, { files: chosen }) {
    if (chosen.length === 0) return;
    event.preventDefault();
    attach([...chosen]);
  }

  const onKeyDown = (event) => hasKeyboard && event.key === "Enter" && !event.shiftKey && !event.isComposing && submit(event);
  // A spreadsheet copies its cells both as text and as a picture.
  const onPaste = (event) => event.clipboardData.getData("text/plain") || takeFiles(event, event.clipboardData);
  const onPick = ({ target }) => {
    attach([...target.files]);
    target.value = ""; // so that the same file can be chosen again
    restFocus();
  };

  return html`<div class="composer">
    <${Problem} text=${writing.problem ?? stopping.problem} />
    <form onSubmit=${submit}>
      ${files.length > 0 &&
      html`<div class="attachments">
        ${files.map(
          (file) => html`<span class="chip">
            ${file.preview ? html`<img src=${file.preview} alt="" />` : html`<${Icon} name="file" />`}
            <bdi>${file.name}</bdi>
            <${Button} icon="close" label="Remove ${file.name}" onClick=${() => (detach([file]), restFocus())} />
          </span>`,
        )}
      </div>`}
      <textarea
        id="text" ref=${box} rows="1" dir="auto" aria-label="Message" value=${text}
        placeholder=${chat.isBusy ? "Add something" : "Write a message"}
        onInput=${({ target }) => write(target.value)} onKeyDown=${onKeyDown} onPaste=${onPaste}
      ></textarea>
      <input ref=${picker} type="file" accept=${ACCEPTED} multiple hidden onChange=${onPick} />
      <${Button} class="attach" icon="attach" label="Attach a file" onClick=${() => picker.current.click()} />
      ${chat.isBusy && html`<${Button} class="filled" icon="stop" label="Stop" aria-keyshortcuts="Escape" onClick=${stop} />`}
      <${Button}
        type="submit" class="primary" icon=${writing.busy ? "spinner" : "send"} label="Send"
        aria-disabled=${writing.busy || (!text.trim() && files.length === 0)}
      />
    </form>
    ${hasKeyboard && html`<small>Enter sends · Shift+Enter adds a line · Esc stops the answer</small>`}
  </div>`;
}
