// Rates an answer.

import { Button, Problem, announce, html, useAction } from "../shared/ui.js";
import { useState } from "../vendor/preact.js";

/** A second click on a thumb takes it back. A thumb down counts at once, and then asks why. */
export function Thumbs({ chat, entry }) {
  const { run, problem } = useAction();
  const [isAsking, setAsking] = useState(false);
  const given = chat.transcript.feedback[entry.id]?.score;
  const rate = (score, comment) =>
    run(async () => {
      await chat.command({ type: "feedback", entry_id: entry.id, score, comment });
      setAsking(score < 0 && comment === undefined);
      announce(score ? "Thank you for the feedback." : "The feedback was taken back.");
    });
  const thumb = (score, label) =>
    html`<${Button} class=${score < 0 ? "down" : ""} icon="thumb" label=${label} aria-pressed=${given === score} onClick=${() => rate(given === score ? 0 : score)} />`;
  function onSubmit(event) {
    event.preventDefault();
    event.target.parentNode.querySelector(".down").focus(); // the form is about to go
    rate(-1, new FormData(event.target).get("comment").toWellFormed());
  }
  return html`${thumb(1, "Good answer")}${thumb(-1, "Bad answer")}
    ${isAsking &&
    html`<form class="comment" onSubmit=${onSubmit}>
      <input name="comment" dir="auto" maxlength="1000" aria-label="What was wrong?" placeholder="What was wrong?" />
      <${Button} type="submit">Submit<//>
    </form>`}
    <${Problem} text=${problem} />`;
}
