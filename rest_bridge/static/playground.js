// Text reaches the page only through textContent and value, so it is never markup.
import { all, find, newCard, readQuestion, showAnswer, showClassifiersQuestion, typedIn } from "./cards.js";
import { Problem, call, get, watch } from "./problems.js";
import { requests, snippets } from "./snippets.js";
import { showSpan } from "./spans.js";

const EXAMPLE = {
  state: "I was charged twice for my March invoice. Please send the money back today, or I will cancel.",
  format: "text",
  cards: [
    ["choice", "Which team should handle this message?", "billing: Charges and refunds\ntechnical: Bugs and outages\nsales: New contracts"],
    ["noul", "Does the customer ask for a refund?", ""],
    ["score", "How upset is the customer?", "calm\nannoyed\nfurious"],
  ],
};

const authorised = () => ({ Authorization: `Bearer ${find("#key").value.trim()}` });
let pending = new AbortController();
let server = { grpcPort: "50051", most: {} };
let classifiers = new Map();

function addCard(...typed) {
  const card = newCard(...typed);
  find(".remove", card).onclick = () => {
    card.remove();
    changed();
  };
  find("#questions").append(card);
  return card;
}

function readCall() {
  const [state, isJson] = [find("#state").value, find("#format").value === "json"];
  try {
    if (isJson && !(JSON.parse(state) instanceof Object)) throw new Error("it must be an object or an array");
  } catch (error) {
    throw new Problem(`This cannot be sent as JSON: ${error.message}.`, "state");
  }
  if (!all(".question").length) throw new Problem("Add a question first.");
  return { state, isJson, scan: find("#scan").checked, questions: all(".question").map((card, index) => readQuestion(card, `q${index + 1}`, server.most)) };
}

// For this tab alone, and never the key. A browser may refuse, and then nothing is kept.
function remember() {
  const typed = { state: find("#state").value, format: find("#format").value, scan: find("#scan").checked, cards: all(".question").map(typedIn) };
  try {
    sessionStorage.setItem("playground", JSON.stringify(typed));
  } catch {}
}

function remembered() {
  try {
    return JSON.parse(sessionStorage.getItem("playground"));
  } catch {
    return null;
  }
}

function say(text, failed = false) {
  find("#status").textContent = text;
  find("#status").classList.toggle("failed", failed);
}

function showProblem(problem) {
  if (problem.name === "AbortError") return;
  const card = all(".question").find((_, index) => `q${index + 1}` === problem.place);
  const place = problem.place === "state" ? find("#state-problem") : card && find(".problem", card);
  say(place ? "Mend what is marked in red, and try again." : problem.message, true);
  if (place) place.textContent = problem.message;
  (place ?? find("#status")).scrollIntoView({ block: "center" });
}

// An answer must never stand beside a question that it does not belong to.
function changed() {
  pending.abort();
  pending = new AbortController();
  for (const element of all(".answer, .span, .problem, #copied")) element.replaceChildren();
  find("#snippet").hidden = true;
  find("#state").dir = find("#format").value === "json" ? "ltr" : "auto";
  showClassifiers();
  say("");
  remember();
}

function showClassifiers() {
  for (const card of all(".question")) showClassifiersQuestion(card, classifiers);
}

// By the question's place in its request.
function fitsOf(headers) {
  const entries = (headers.get("X-Scorer-Fits-By-Question") ?? "").matchAll(/(\d+)=([^,]+)/g);
  return Object.fromEntries([...entries].map(([, place, fit]) => [place, decodeURIComponent(fit)]));
}

async function ask() {
  changed();
  say("Asking…");
  const typed = readCall();
  const [sent, started] = [requests(typed), performance.now()];
  const options = { method: "POST", headers: { ...authorised(), "Content-Type": "application/json" }, signal: pending.signal };
  const calls = sent.map(({ url, body, asked }) => call(url, { ...options, body }, "answers", asked.map(({ id }) => id)));
  const replies = await watch(Promise.all(calls), (text, failed) => say(`Asking… ${text}`, failed));
  const tokens = replies.reduce((sum, { reply }) => sum + reply.usage.input_tokens, 0);
  say(`${Math.round(performance.now() - started)} ms · ${tokens} tokens`);
  for (const [index, { asked }] of sent.entries()) {
    const [answers, fits] = [Object.values(replies[index].reply.answers), fitsOf(replies[index].headers)];
    for (const [place, question] of asked.entries()) {
      showAnswer(question, answers[place], fits[place]);
      if (typed.scan) showSpan(find(".span", question.card), typed, answers[place]);
    }
  }
  describeServer();
}

async function copy(language) {
  const [snippet, copied] = [find("#snippet"), find("#copied")];
  snippet.textContent = snippets[language](readCall(), server.grpcPort);
  snippet.hidden = false;
  const reads = `It reads the key from SCORER_API_KEY${language === "grpcurl" ? ", and another address from SCORER_TARGET" : ""}.`;
  try {
    await navigator.clipboard.writeText(snippet.textContent);
    copied.textContent = `Copied. ${reads}`;
  } catch {
    getSelection().selectAllChildren(snippet); // Browsers lend the clipboard to secure pages only.
    copied.textContent = `Selected: press Ctrl+C. ${reads}`;
  }
  snippet.scrollIntoView({ block: "nearest" });
  copied.scrollIntoView({ block: "nearest" });
}

// It may have been restarted with another model, port or classifiers.
async function describeServer() {
  server = (await get("assets/server.json", "grpcPort")) ?? server;
  find("#model").textContent = (await get("health", "model"))?.model ?? "The scorer is not serving";
  const listed = find("#key").value ? await get("v1/classifiers", "classifiers", authorised()) : null;
  classifiers = new Map(Object.entries(listed?.classifiers ?? {}));
  find("#classifiers").replaceChildren(...[...classifiers.keys()].map((name) => new Option(name, name)));
  showClassifiers();
}

const form = find("form");
form.onsubmit = (event) => {
  event.preventDefault();
  ask().catch(showProblem);
};
form.oninput = changed;
form.onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
};
for (const button of all("[data-add]")) {
  button.onclick = () => {
    find(".instructions, .name", addCard(button.dataset.add)).focus();
    changed();
  };
}
for (const button of all("[data-copy]")) button.onclick = () => copy(button.dataset.copy).catch(showProblem);
find("#key").onchange = window.onfocus = describeServer;

const { state, format, scan, cards } = remembered() ?? EXAMPLE;
find("#state").value = state;
find("#format").value = format;
find("#scan").checked = scan;
for (const card of cards) addCard(...card);
changed();
find("#key").focus();
describeServer();
