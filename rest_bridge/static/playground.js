// Text reaches the page only through textContent and value, so it is never markup.
import { Problem, call } from "./problems.js";
import { requests, snippets } from "./snippets.js";

const KINDS = {
  choice: { title: "Choice", hint: "One option a line. After “: ” a description may follow." },
  noul: { title: "Yes or no" },
  score: { title: "Scale", hint: "One level a line, from low to high." },
  classifier: { title: "Classifier, as NAME or NAME@VERSION" },
};
const EXAMPLE = {
  state: "I was charged twice for my March invoice. Please send the money back today, or I will cancel.",
  format: "text",
  cards: [
    ["choice", "Which team should handle this message?", "billing: Charges and refunds\ntechnical: Bugs and outages\nsales: New contracts"],
    ["noul", "Does the customer ask for a refund?", ""],
    ["score", "How upset is the customer?", "calm\nannoyed\nfurious"],
  ],
};

const find = (selector, root = document) => root.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];
const fromTemplate = (id) => find(id).content.firstElementChild.cloneNode(true);
const authorised = () => ({ Authorization: `Bearer ${find("#key").value.trim()}` });
let pending = new AbortController();
let grpcPort = "50051";

function addCard(type, instructions = "", lines = "") {
  const card = fromTemplate("#question");
  card.dataset.type = type;
  find(".kind", card).textContent = KINDS[type].title;
  find(type === "classifier" ? ".instructions" : ".name", card).remove();
  find(".instructions, .name", card).value = instructions;
  find(".lines", card).value = lines;
  if (KINDS[type].hint) find(".hint", card).textContent = KINDS[type].hint;
  else find(".listed", card).remove();
  find(".remove", card).onclick = () => {
    card.remove();
    changed();
  };
  find("#questions").append(card);
  return card;
}

const typedIn = (card) => [card.dataset.type, find(".instructions, .name", card).value, find(".lines", card)?.value ?? ""];

function readQuestion(card, index) {
  const [type, instructions, lines] = typedIn(card);
  const options = lines.split("\n").map((line) => line.trim()).filter(Boolean).map((line) => {
    const [name, ...rest] = type === "choice" ? line.split(": ") : [line];
    return { name, description: rest.join(": ") || null };
  });
  const id = `q${index + 1}`;
  const twice = options.find(({ name }, place) => options.findIndex((other) => other.name === name) < place);
  if (type === "choice" && twice) throw new Problem(`The option “${twice.name}” is listed twice.`, id);
  return { id, type, instructions: type === "classifier" ? instructions.trim() : instructions, options, card };
}

function readCall() {
  const [state, isJson] = [find("#state").value, find("#format").value === "json"];
  try {
    if (isJson && !(JSON.parse(state) instanceof Object)) throw new Error("it must be an object or an array");
  } catch (error) {
    throw new Problem(`This cannot be sent as JSON: ${error.message}.`, "state");
  }
  if (!all(".question").length) throw new Problem("Add a question first.");
  return { state, isJson, questions: all(".question").map(readQuestion) };
}

// For this tab alone, and never the key. A browser may refuse, and then nothing is kept.
function remember() {
  const typed = { state: find("#state").value, format: find("#format").value, cards: all(".question").map(typedIn) };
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
  say(place ? "Nothing was answered. The cause is shown where it lies." : problem.message, true);
  if (place) place.textContent = problem.message;
  (place ?? find("#status")).scrollIntoView({ block: "center" });
}

function showAnswer({ options, card }, answer) {
  const { type, probabilities } = answer;
  const names = options.length ? options.map(({ name }) => name) : Object.values(answer.legend ?? Object.keys(probabilities ?? {}));
  const shares =
    type === "noul"
      ? [["yes", answer.noul], ["no", 1 - answer.noul]]
      : names.map((name, index) => [name, probabilities[type === "score" ? index : name]]);
  const verdict = {
    choice: () => answer.choice,
    noul: () => (answer.noul >= 0.5 ? "yes" : "no"),
    score: () => `${answer.score.toFixed(2)} on 0 to ${names.length - 1}`,
  }[type]();
  const heading = document.createElement("p");
  const confidence = answer.confidence ?? Math.abs(2 * answer.noul - 1);
  const flags = [answer.version && `version ${answer.version}`, answer.out_of_scope && "out of scope", answer.needs_review && "needs review"];
  heading.textContent = [verdict, `confidence ${confidence.toFixed(2)}`, ...flags.filter(Boolean)].join(" · ");
  const bars = shares.map(([name, share]) => {
    const bar = fromTemplate("#bar");
    find("span", bar).textContent = find("meter", bar).ariaLabel = name;
    find("meter", bar).value = share;
    find("output", bar).textContent = `${(100 * share).toFixed(1)}%`;
    return bar;
  });
  find(".answer", card).replaceChildren(heading, ...bars);
}

// An answer must never stand beside a question that it does not belong to.
function changed() {
  pending.abort();
  pending = new AbortController();
  for (const element of all(".answer, .problem")) element.replaceChildren();
  find("#snippet").hidden = true;
  say("");
  remember();
}

async function ask() {
  changed();
  say("Asking…");
  const [sent, started] = [requests(readCall()), performance.now()];
  const options = { method: "POST", headers: { ...authorised(), "Content-Type": "application/json" }, signal: pending.signal };
  const replies = await Promise.all(sent.map(({ url, body, asked }) => call(url, { ...options, body }, asked.map(({ id }) => id))));
  const tokens = replies.reduce((sum, { usage }) => sum + usage.input_tokens, 0);
  say(`${Math.round(performance.now() - started)} ms · ${tokens} tokens`);
  for (const [index, { asked }] of sent.entries()) {
    const answers = Object.values(replies[index].answers);
    for (const [place, question] of asked.entries()) showAnswer(question, answers[place]);
  }
  describeServer();
}

async function copy(language) {
  const snippet = find("#snippet");
  snippet.textContent = snippets[language](readCall(), grpcPort);
  snippet.hidden = false;
  const reads = `It reads the key from SCORER_API_KEY${language === "grpcurl" ? ", and another address from SCORER_TARGET" : ""}.`;
  try {
    await navigator.clipboard.writeText(snippet.textContent);
    say(`Copied. ${reads}`);
  } catch {
    getSelection().selectAllChildren(snippet); // Browsers lend the clipboard to secure pages only.
    say(`Selected: press Ctrl+C. ${reads}`);
  }
}

// It may have been restarted with another model, port or classifiers.
async function describeServer() {
  const get = (path, headers) => call(path, { headers }).catch(() => ({}));
  grpcPort = (await get("assets/server.json")).grpcPort ?? grpcPort;
  find("#model").textContent = (await get("health")).model ?? "The scorer is not serving";
  const { classifiers = {} } = find("#key").value ? await get("v1/classifiers", authorised()) : {};
  find("#classifiers").replaceChildren(...Object.keys(classifiers).map((name) => new Option(name, name)));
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

const { state, format, cards } = remembered() ?? EXAMPLE;
find("#state").value = state;
find("#format").value = format;
for (const card of cards) addCard(...card);
find("#key").focus();
describeServer();
