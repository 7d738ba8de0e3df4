// A conversation with the model, shown as it comes. Without a chat template, each prompt stands alone.

const DEFAULT_MAX_TOKENS = 512;
const PROMPT_KINDS = {
  chat: { heading: "Chat", example: "Why is the sky blue?" },
  text: { heading: "Complete a text", example: "The sky is blue because" },
  token_ids: { heading: "Complete token ids", example: "Token ids, such as 1 2 3" },
};
const ENDINGS = { length: " It reached the limit on tokens.", abort: " The server aborted it." };

let turns = [];
let generating = null; // the AbortController of the reply that is coming
let servingId = null; // the server's `start_id`, while it is serving

// A prompt and its reply, in the page.
class Turn {
  content = "";
  reasoning = "";
  layouts = []; // that made its tokens, in order

  constructor(prompt) {
    this.prompt = prompt;
    const [asked, thought, answer] = ["asked", "thought", "answer"].map((kind) => element("p", kind));
    for (const paragraph of [asked, thought, answer]) paragraph.dir = "auto";
    asked.append(prompt);
    const folder = element("details", "reasoning", element("summary", "", "Reasoning"), thought);
    Object.assign(folder, { open: true, hidden: true });
    const note = element("p", "note");
    note.role = "status";
    Object.assign(this, { thought, answer, folder, note, node: element("li", "turn", asked, folder, answer, note) });
  }

  get isAnswered() {
    return this.content !== "" || this.reasoning !== "";
  }

  get messages() {
    const reply = { role: "assistant", content: this.content, reasoning_content: this.reasoning || undefined };
    return [{ role: "user", content: this.prompt }, reply];
  }

  add({ delta, text, token_ids: ids, layouts }) {
    const layout = layouts?.at(-1) ?? this.layouts.at(-1);
    if (layout !== this.layouts.at(-1)) this.layouts.push(layout);
    const content = delta?.content ?? ids?.map((id) => `${id} `).join("") ?? text ?? "";
    const reasoning = delta?.reasoning_content ?? "";
    this.content += content;
    this.reasoning += reasoning;
    this.folder.hidden = this.reasoning === "";
    appendRun(this.thought, layout, reasoning);
    appendRun(this.answer, layout, content);
  }

  tell(note, isProblem = false) {
    say(this.note, note);
    this.note.classList.toggle("problem", isProblem);
  }
}

// One span for each run of a layout's tokens, since a reply may have tens of thousands.
function appendRun(paragraph, layout, text) {
  if (text === "") return;
  if (paragraph.lastChild?.className === layout) paragraph.lastChild.firstChild.appendData(text);
  else paragraph.append(element("span", layout, text));
}

function readTokenIds(text) {
  const words = text.split(/[\s,[\]]+/).filter(Boolean);
  const other = words.find((word) => !/^\d+$/.test(word));
  if (other) throw new Error(`this model has no tokenizer, and “${other}” is not a token id`);
  return words.map(Number);
}

function requestFor(prompt, earlier) {
  const common = {
    stream: true,
    stream_options: { include_usage: true },
    return_layout: true,
    max_tokens: byId("max-tokens").valueAsNumber,
    temperature: byId("temperature").valueAsNumber,
  };
  if (feed.stats.prompts === "chat") {
    const messages = [...earlier.flatMap((turn) => turn.messages), { role: "user", content: prompt }];
    return { path: "v1/chat/completions", body: { ...common, messages } };
  }
  const ids = feed.stats.prompts === "token_ids";
  const body = { ...common, prompt: ids ? readTokenIds(prompt) : prompt, return_token_ids: ids };
  return { path: "v1/completions", body };
}

// Other lines are the blank ones between events, and the comments with which proxies keep a stream open.
async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("the connection closed before the reply ended");
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
}

// Returns the note to show under the reply.
async function generate(turn, earlier, signal) {
  const start = performance.now();
  const { path, body } = requestFor(turn.prompt, earlier);
  let firstMs, tokens, finish;
  for await (const chunk of chunksOf(await ask(path, { body, signal, expected: "text/event-stream" }))) {
    if (chunk.error) throw new Refusal(chunk.error);
    const [choice] = chunk.choices;
    tokens = chunk.usage?.completion_tokens ?? tokens;
    finish = choice?.finish_reason ?? finish;
    if (choice) turn.add(choice);
    if (firstMs === undefined && turn.layouts.length > 0) {
      firstMs = performance.now() - start;
      turn.tell("Generating…");
    }
  }
  const total = `${counted(tokens, "token")} in ${((performance.now() - start) / 1000).toFixed(2)} s`;
  const made = `, the first after ${whole(firstMs)} ms, ${layoutsInWords(turn.layouts)}`;
  return `${total}${tokens > 0 ? made : ""}.${ENDINGS[finish] ?? ""}`;
}

function layoutsInWords(layouts) {
  const settled = layouts.filter((layout) => layout !== "switching").map(layoutName);
  if (settled.length === 0) return "in mid-switch";
  return settled.length > 3 ? "in TP and EP by turns" : `in ${settled.join(" then ")}`;
}

// They are no part of the conversation, and their errors are out of date.
function dropUnansweredTurns() {
  for (const turn of turns) if (!turn.isAnswered) turn.node.remove();
  turns = turns.filter((turn) => turn.isAnswered);
}

async function converse(prompt) {
  dropUnansweredTurns();
  const earlier = [...turns];
  const turn = new Turn(prompt);
  turns.push(turn);
  byId("turns").append(turn.node);
  byId("log").scrollTop = 0; // which is its end
  byId("prompt").value = "";
  turn.tell("Waiting for the first token…");
  const { signal } = (generating = new AbortController());
  drawChat();
  try {
    turn.tell(await generate(turn, earlier, signal));
  } catch (error) {
    const isFull = error.code === "context_length_exceeded" && earlier.length > 0;
    const failure = `${turn.isAnswered ? "Cut short" : "No reply"} at ${clockTime()}: ${causeOf(error)}`;
    turn.tell(signal.aborted ? "Stopped." : failure + (isFull ? " Clear starts a new chat." : ""), !signal.aborted);
    if (!turn.isAnswered) byId("prompt").value ||= prompt;
  }
  generating.abort(); // hangs up on a stream that could not be read
  generating = null;
  const wasOnStop = document.activeElement === byId("stop");
  drawChat();
  if (wasOnStop) byId("send").focus();
}

function drawChat() {
  const { prompts, max_model_len: context } = feed.stats;
  const formerId = servingId;
  servingId = feed.state === "serving" ? feed.stats.start_id : null;
  const isOutOfDate = servingId && servingId !== formerId && turns.at(-1)?.note.matches(".problem");
  if (isOutOfDate) dropUnansweredTurns();

  say(byId("chat-heading"), PROMPT_KINDS[prompts].heading);
  byId("prompt").placeholder = PROMPT_KINDS[prompts].example;
  const fitting = String(Math.min(DEFAULT_MAX_TOKENS, Math.floor(context / 2)));
  if (byId("max-tokens").defaultValue !== fitting) byId("max-tokens").defaultValue = fitting;
  byId("send").disabled = generating !== null || !feed.takesRequests;
  byId("stop").disabled = generating === null;
  byId("clear").disabled = generating !== null || turns.length === 0;
  byId("no-turns").hidden = turns.length > 0;
}

// An empty box is no error: it is what the second tap of a double tap finds.
byId("chat").onsubmit = (event) => {
  event.preventDefault();
  if (byId("prompt").value.trim() !== "") converse(byId("prompt").value);
};

// A click from the keyboard has no count. From the box, Tab then skips the disabled Send and reaches Stop.
byId("send").onclick = ({ detail }) => {
  if (detail === 0) byId("prompt").focus();
};

byId("stop").onclick = () => generating?.abort();

byId("clear").onclick = () => {
  turns = [];
  byId("turns").replaceChildren();
  byId("prompt").focus();
  drawChat();
};

byId("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  byId("send").click();
};
