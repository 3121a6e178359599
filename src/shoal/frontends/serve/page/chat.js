// The chat page. Whatever a model, a user or the server wrote enters it only as text nodes.
import { KeyError, listModels, streamChat } from "./client.js";

const byId = (id) => document.getElementById(id);
const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);
const KEY_ITEM = "shoal-api-key";
const needsKey = document.body.dataset.needsKey === "true";

let key = (needsKey && sessionStorage.getItem(KEY_ITEM)) || "";
let turns = []; // Each has a question, and a Reply for each model that was asked.
let running = null; // The AbortController of the replies that are being written.

// Follows the growing text, unless the reader has scrolled up.
function keepingTheEndInView(change) {
  const view = byId("scroller");
  const isAtEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 48;
  change();
  if (isAtEnd) view.scrollTop = view.scrollHeight;
}

// Appends only what is new, so that the reader's selection stays.
function extend(element, text) {
  if (!text) return;
  const node = element.firstChild ?? element.appendChild(new Text());
  node.appendData(text.slice(node.length));
}

function explain(error) {
  if (error instanceof KeyError) askForKey(key ? error.message : "");
  return error instanceof TypeError ? "The server cannot be reached." : error.message;
}

class Reply {
  element = fromTemplate("reply");
  #reasoning = "";
  #content = "";
  #problem = "";
  #isWriting = true;
  #frame = 0; // The pending request to draw, if there is one.
  #asked = performance.now();
  #first = null; // These two are the time and the token count of an event.
  #latest = null;
  #ending = "";

  constructor(model) {
    this.model = model;
    this.#part("h3").textContent = model;
  }

  // As the next request sends it back, or null if it has no answer.
  get message() {
    if (!this.#content) return null;
    return { role: "assistant", content: this.#content, reasoning_content: this.#reasoning || undefined };
  }

  async write(request, signal) {
    try {
      for await (const event of streamChat({ ...request, model: this.model }, key, signal)) this.#add(event);
    } catch (error) {
      if (signal.aborted) this.#ending = "stopped";
      else this.#problem = explain(error);
    }
    this.#isWriting = false;
    this.#draw();
  }

  #part(selector) {
    return this.element.querySelector(selector);
  }

  #add({ choices: [choice], usage }) {
    if (!choice) return;
    this.#reasoning += choice.delta.reasoning ?? "";
    this.#content += choice.delta.content ?? "";
    if (choice.finish_reason === "length") this.#ending = "cut off at the token limit";
    this.#latest = { time: performance.now(), tokens: usage.completion_tokens };
    this.#first ??= this.#latest;
    // A fast model writes many tokens a frame, and the page could not be laid out for each of them.
    this.#frame ||= requestAnimationFrame(() => this.#draw());
  }

  #draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    keepingTheEndInView(() => {
      const [details, content] = [this.#part("details"), this.#part(".content")];
      details.hidden = !this.#reasoning;
      if (this.#content && !content.firstChild) details.open = false;
      extend(this.#part(".reasoning"), this.#reasoning);
      extend(content, this.#content);
      this.#part(".error").textContent = this.#problem;
      this.#part(".figures").textContent = this.#figures();
      this.element.setAttribute("aria-busy", this.#isWriting);
    });
  }

  // The rate leaves out the wait for the first token, which the prompt and the queue decide.
  #figures() {
    const [first, latest] = [this.#first, this.#latest];
    const figures = [];
    if (latest) {
      figures.push(`${latest.tokens} ${latest.tokens === 1 ? "token" : "tokens"}`);
      const rate = (1000 * (latest.tokens - first.tokens)) / (latest.time - first.time);
      if (Number.isFinite(rate) && rate > 0) figures.push(`${rate.toFixed(rate < 100 ? 1 : 0)} tokens/s`);
      figures.push(`first in ${((first.time - this.#asked) / 1000).toFixed(2)} s`);
    }
    if (this.#ending) figures.push(this.#ending);
    return figures.join(" · ");
  }
}

// Each side goes on from its own replies. In a turn that had one reply, both go on from that.
function messagesFor(side, question) {
  const system = byId("system").value.trim();
  const earlier = turns.flatMap((turn) => {
    const answer = (turn.replies[side] ?? turn.replies[0]).message;
    return answer ? [{ role: "user", content: turn.question }, answer] : [];
  });
  return [...(system ? [{ role: "system", content: system }] : []), ...earlier, { role: "user", content: question }];
}

// The sides share a seed, so that two equal models give equal replies.
function readSettings() {
  const number = (id) => (byId(id).value === "" ? undefined : Number(byId(id).value));
  const [seed] = crypto.getRandomValues(new Uint32Array(1));
  return { temperature: number("temperature"), max_tokens: number("max-tokens"), seed };
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}

function fitMessage() {
  const box = byId("message");
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
}

async function send() {
  const question = byId("message").value.trim();
  if (!question || running || byId("send").disabled) return;
  const replies = [byId("model").value, byId("other").value].filter(Boolean).map((model) => new Reply(model));
  const settings = readSettings();
  const requests = replies.map((_, side) => ({ ...settings, messages: messagesFor(side, question) }));
  turns.push({ question, replies });

  const element = fromTemplate("turn");
  element.querySelector(".question").textContent = question;
  element.querySelector(".replies").append(...replies.map((reply) => reply.element));
  byId("turns").append(element);
  byId("message").value = "";
  fitMessage();
  byId("scroller").scrollTop = byId("scroller").scrollHeight;

  setRunning(new AbortController());
  await Promise.all(replies.map((reply, side) => reply.write(requests[side], running.signal)));
  setRunning(null);
}

// Starts with the base beside its first adapter. The user's choices survive entering a key again.
function showModels(models) {
  const isFirstTime = byId("model").options.length === 0;
  const fill = (id, options, initial) => {
    const chosen = isFirstTime ? initial : byId(id).value;
    byId(id).replaceChildren(...options);
    byId(id).selectedIndex = Math.max(0, options.findIndex((option) => option.value === chosen));
  };
  fill("model", models.map((model) => new Option(model, model)), models[0]);
  fill("other", [new Option("Compare with…", ""), ...models.map((model) => new Option(model, model))], models[1]);
  byId("other").hidden = models.length === 1;
  byId("hint").textContent =
    models.length === 1
      ? `You are talking to ${models[0]}.`
      : "Choose two models above to see their replies side by side, or one to talk to it alone.";
  byId("send").disabled = false;
}

function askForKey(problem) {
  sessionStorage.removeItem(KEY_ITEM);
  byId("key-problem").textContent = problem;
  byId("unlock").returnValue = "";
  if (!byId("unlock").open) byId("unlock").showModal();
  byId("key").select();
}

async function connect() {
  try {
    showModels(await listModels(key));
    if (key) sessionStorage.setItem(KEY_ITEM, key);
    byId("problem").textContent = "";
  } catch (error) {
    const problem = explain(error);
    if (error instanceof KeyError) return;
    byId("problem").textContent = problem;
  }
  byId("unlock").close("done");
  byId("message").focus();
}

function onSubmit(id, action) {
  byId(id).addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

function showSettings(isShown) {
  byId("settings").hidden = !isShown;
  byId("show-settings").setAttribute("aria-expanded", isShown);
}

onSubmit("composer", send);
onSubmit("key-form", () => {
  key = byId("key").value.trim();
  connect();
});
// The page is of no use without a key, and a browser does not let it refuse Escape.
byId("unlock").addEventListener("close", ({ target }) => target.returnValue || target.open || target.showModal());
byId("message").addEventListener("input", fitMessage);
byId("message").addEventListener("keydown", (event) => {
  // A phone's keyboard has no Shift+Enter, so there Enter starts a line.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  byId("composer").requestSubmit();
});
byId("stop").addEventListener("click", () => {
  running?.abort();
  byId("message").focus();
});
byId("clear").addEventListener("click", () => {
  running?.abort();
  turns = [];
  byId("turns").replaceChildren();
  byId("message").focus();
});
byId("show-settings").addEventListener("click", () => showSettings(byId("settings").hidden));
// The browser can point to a bad value only if it is visible.
byId("settings").addEventListener("invalid", () => showSettings(true), { capture: true });

if (needsKey && !key) askForKey("");
else connect();
