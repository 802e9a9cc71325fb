// Every string from the server goes into the page as a text node. Addresses are relative, for proxies.

const MOST_GPUS = 24, MOST_MODELS = 100, MOST_FAILURES = 5, MOST_TOKENS = 256;
// The gateway takes no longer header.
const MOST_KEY_BYTES = 2 ** 16;
const STALE_MS = 4000;
const TINTS = ["#f98a5b", "#5aa9f5", "#4fcf9f", "#c792f2", "#f0c24f", "#f27ea9", "#56cfdc", "#a9c95a"];
const HEALTH = { healthy: "good", degraded: "warn", unknown: "warn", faulty: "bad" };
const UNDER_WAY = ["SizingQueued", "Sizing", "Reserving", "Probing", "UpgradeQueued", "MakingRoom", "Starting", "Loading", "Unreconciled"];
const ROLLOUT = { Progressing: ["warn", "rolling out"], Stuck: ["bad", "rollout stuck"] };

const $ = (id) => document.getElementById(id);
const main = document.querySelector("main");
const sum = (items, of) => items.reduce((total, each) => total + of(each), 0);
const short = (name) => name.replace(/^default\//, "");

function make(kind, children = [], { style = {}, ...properties } = {}) {
  const [tag, ...classes] = kind.split(".");
  const node = Object.assign(document.createElement(tag), { className: classes.join(" ") }, properties);
  for (const [name, value] of Object.entries(style)) node.style.setProperty(name, value);
  node.append(...[children].flat(2).filter((child) => child || child === 0));
  return node;
}

// What has not changed is left alone, so that a selection or an open menu outlasts a refresh.
function fill(parent, children) {
  const old = [...parent.children];
  children.forEach((child, at) => {
    if (!old[at]) parent.append(child);
    else if (!old[at].isEqualNode(child)) old[at].replaceWith(child);
  });
  old.slice(children.length).forEach((child) => child.remove());
}

function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  return `${Number((bytes / 1024 ** power).toFixed(1))}${["", "Ki", "Mi", "Gi", "Ti"][power]}`;
}

const tints = new Map();
function tinted(model) {
  if (!tints.has(model.key)) tints.set(model.key, TINTS[tints.size % TINTS.length]);
  return { "--tint": tints.get(model.key) };
}
const named = (model) => [make("i.dot", [], { style: tinted(model) }), short(model.key)];

// The key, and asking with it

class Refused extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

async function ask(path, options = {}) {
  const key = sessionStorage.getItem("hotseat-key");
  // A header holds bytes.
  const headers = key ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};
  const answer = await fetch(path, { ...options, cache: "no-store", headers: { ...headers, ...options.headers } });
  if (answer.ok) return answer;
  const body = await answer.json().catch(() => null);
  throw new Refused(answer.status, body?.error?.message ?? `HTTP ${answer.status}`);
}

function showLink(text, mood) {
  if ($("link").textContent !== text) Object.assign($("link"), { textContent: text, className: `pill ${mood}` });
}

function askForKey(why) {
  sessionStorage.removeItem("hotseat-key");
  $("key-note").textContent = why ?? "It is kept in this tab only.";
  facts = null;
  clearTrial();
  main.hidden = $("filter").hidden = $("forget").hidden = true;
  $("sign-in").hidden = false;
  $("key").focus();
  showLink("locked", "warn");
}

$("sign-in").onsubmit = (event) => {
  event.preventDefault();
  const key = $("key").value.trim();
  $("key").value = "";
  if (new Blob([key]).size > MOST_KEY_BYTES) return askForKey("That is too long to be a key.");
  sessionStorage.setItem("hotseat-key", key);
  $("sign-in").hidden = true;
  follow();
};

$("forget").onclick = () => {
  sessionStorage.removeItem("hotseat-key");
  location.reload();
};

// The facts

let facts = null;

async function follow() {
  for (;;) {
    const slow = setTimeout(showStale, STALE_MS);
    try {
      if (!document.hidden || !facts) await refresh();
    } catch (error) {
      const key = sessionStorage.getItem("hotseat-key");
      if (error.status === 401) return askForKey(key && "That key was refused.");
      // A key that has yet to work may be the cause, as when a proxy finds it too long.
      if (key && !facts && !(error.status >= 500)) return askForKey(`The request with that key failed: ${error.message}`);
      showStale();
    } finally {
      clearTimeout(slow);
    }
    // A large fleet's answer is large, and is asked for less often.
    await new Promise((done) => setTimeout(done, 500 + 5 * (facts?.models.length ?? 0)));
  }
}

function showWarning(text) {
  if ($("warning").textContent !== text) $("warning").textContent = text;
}

function showStale() {
  showLink("no answer, trying again", "bad");
  main.classList.add("stale");
  $("forget").hidden = !sessionStorage.getItem("hotseat-key");
  if (facts) showWarning(`The gateway does not answer. This is how things stood at ${facts.time.toLocaleString()}.`);
}

async function refresh() {
  const read = async (path) => (await ask(path, { signal: AbortSignal.timeout(10000) })).json();
  const [{ gpus, models, warning }, { lanes, open }] = await Promise.all([read("status"), read("activity")]);
  for (const model of models) {
    model.key = `${model.namespace}/${model.name}`;
    for (const replica of model.replicas) {
      const name = replica.pod.includes("/") ? replica.pod : `${model.namespace}/${replica.pod}`;
      Object.assign(replica, { name, model, lane: lanes[name] ?? [] });
    }
    // The gateway knows its own count to the moment. The replicas' include other gateways', and lag.
    for (const adapter of model.adapters) adapter.key = `${model.key}/${adapter.name}`;
    const own = sum([model, ...model.adapters], (each) => open[each.key] ?? 0);
    model.requests = Math.max(own, sum(model.replicas, (each) => each.requests));
    const requestsIf = (awake) => sum(model.replicas, (each) => ((each.state === "Awake") === awake ? each.requests : 0));
    model.awake = model.replicas.some((each) => each.state === "Awake" && !each.draining);
    model.waiting = model.awake ? requestsIf(false) : model.requests - requestsIf(true);
  }
  const replicas = models.flatMap((model) => model.replicas);
  for (const gpu of gpus) gpu.replicas = replicas.filter((each) => each.gpus.includes(gpu.name));
  facts = { gpus, models, time: new Date() };
  main.hidden = $("filter").hidden = false;
  draw();
  followTrial(main.classList.contains("stale"));
  showWarning(warning ?? "");
  main.classList.remove("stale");
  $("forget").hidden = !sessionStorage.getItem("hotseat-key");
  showLink("live", "good");
}

// Drawing them

function draw() {
  const { gpus, models } = facts, wanted = $("filter").value.trim().toLowerCase();
  const matches = (...names) => names.flat(2).some((name) => name.toLowerCase().includes(wanted));
  const someGpus = gpus.filter((gpu) => matches(gpu.name, gpu.replicas.map((each) => each.model.key)));
  const someModels = models.filter((model) => matches(model.key, model.replicas.map((each) => each.gpus), model.adapters.map((each) => each.name)));
  const rest = (found, most, what) =>
    found.length > most ? `And ${found.length - most} more. Use the filter.` : found.length ? "" : `No ${what} to show.`;
  // What is in trouble comes first, so that it is never among the rest.
  const soundGpu = (gpu) => gpu.health === "healthy" && !gpu.cordoned && gpu.pooled;
  const soundModel = (model) => moodOf(model) !== "bad" && model.rollout !== "Stuck";
  someGpus.sort((one, other) => soundGpu(one) - soundGpu(other));
  someModels.sort((one, other) => soundModel(one) - soundModel(other));
  drawTotals(gpus, models);
  drawGpus(someGpus.slice(0, MOST_GPUS));
  fill($("models"), someModels.slice(0, MOST_MODELS).map(modelRow));
  $("gpus-note").textContent = rest(someGpus, MOST_GPUS, "GPU");
  $("models-note").textContent = rest(someModels, MOST_MODELS, "model");
  drawChoices(models);
}
$("filter").oninput = $("span").onchange = draw;

function drawTotals(gpus, models) {
  const tile = (figure, label) => make("div.card", [make("b", figure), make("span.faint", label)]);
  const inService = gpus.filter((gpu) => gpu.pooled && !gpu.cordoned && gpu.health !== "faulty");
  fill($("totals"), [
    tile(`${inService.length} / ${gpus.length}`, "GPUs in service"),
    tile(`${models.filter((model) => model.ready).length} / ${models.length}`, "models ready"),
    tile(sum(models, (model) => model.requests - model.waiting), "requests running"),
    tile(sum(models, (model) => model.waiting), "requests waiting"),
    tile(sum(gpus, (gpu) => gpu.transitions).toLocaleString("en"), "turns taken"),
  ]);
}

// Cards and bookings are kept from one refresh to the next, so that a booking slides to its new size.
function keep(parent, names, create) {
  const old = new Map([...parent.children].map((node) => [node.dataset.name, node]));
  const nodes = names.map((name) => old.get(name) ?? create());
  nodes.forEach((node, at) => (node.dataset.name = names[at]));
  if (nodes.length !== old.size || nodes.some((node, at) => node !== parent.children[at])) parent.replaceChildren(...nodes);
  return nodes;
}

function drawGpus(gpus) {
  const blank = () => make("article.card.gpu", [make("div"), make("div.bar", [], { role: "img" }), make("div.lanes")]);
  keep($("gpus"), gpus.map((gpu) => gpu.name), blank).forEach((card, at) => {
    const gpu = gpus[at], [head, bar, lanes] = card.children;
    const booked = `${size(sum(gpu.bookings, (each) => each.bytes))} of ${size(gpu.capacityBytes)} booked`;
    fill(head, [
      make("div.row", [
        make("h3", gpu.name),
        make(`span.pill.${HEALTH[gpu.health]}`, gpu.health),
        gpu.cordoned && make("span.pill.bad", "cordoned"),
        !gpu.pooled && make("span.pill.bad", "not in the pool"),
        make("span.faint.product", gpu.product),
        make("span.faint", `turn ${gpu.transitions} · ${booked}`),
      ]),
      make("p.note.warn", [gpu.message, gpu.remedy].filter(Boolean).join(". ")),
    ]);
    bar.ariaLabel = booked;
    drawBar(bar, gpu);
    fill(lanes, gpu.replicas.length ? [...gpu.replicas.flatMap(laneRow), make("span"), axis()] : []);
  });
}

const ruler = new OffscreenCanvas(1, 1).getContext("2d");

// A label is left out rather than cut off. The lanes below name each replica in full.
function fitting(node, pixels, texts) {
  const { fontWeight, fontSize, fontFamily, textIndent } = getComputedStyle(node);
  ruler.font = `${fontWeight} ${fontSize} ${fontFamily}`;
  return texts.find((text) => ruler.measureText(text).width + 2 * parseFloat(textIndent) < pixels) ?? "";
}

function drawBar(bar, gpu) {
  const barWidth = bar.clientWidth;
  keep(bar, gpu.bookings.map((each) => each.replica), () => make("div")).forEach((node, at) => {
    const { replica: name, bytes } = gpu.bookings[at], replica = gpu.replicas.find((each) => each.name === name);
    const who = short(replica?.model.key ?? name), label = `${who} · ${size(bytes)}`;
    const share = (100 * bytes) / gpu.capacityBytes;
    Object.assign(node, { className: `booking ${replica?.state ?? ""}`, title: label });
    node.textContent = fitting(node, (barWidth * share) / 100, [label, who, size(bytes)]);
    node.style.width = `${share}%`;
    if (replica) node.style.setProperty("--tint", tinted(replica.model)["--tint"]);
  });
}

function look(state, hasRequests) {
  if (state === "Awake") return hasRequests ? "serving" : "awake";
  if (state === "Failed") return "failed";
  if (state === "Loading" || state === "Pending") return "loading";
  return hasRequests ? "waiting" : "resting";
}

function laneRow(replica) {
  const span = Number($("span").value), percent = (seconds) => `${(100 * seconds) / span}%`;
  const phases = replica.lane.map(([age, state, hasRequests], at) => {
    const end = replica.lane[at + 1]?.[0] ?? 0;
    const style = { right: percent(end), width: percent(Math.min(age, span) - end) };
    return end < span && make(`div.phase.${look(state, hasRequests)}`, [], { style, title: `${state}, ${(age - end).toFixed(1)} s` });
  });
  const waits = replica.requests > 0 && replica.state !== "Awake";
  return [
    make("span", named(replica.model), { title: replica.name }),
    make("div.lane", phases, { style: tinted(replica.model) }),
    waits ? make("span.warn", `${replica.requests} waiting`) : make("span.faint", replica.draining ? "Draining" : replica.state),
  ];
}

function axis() {
  const ages = [1, 0.75, 0.5, 0.25].map((part) => `−${part * $("span").value} s`);
  return make("div.axis", [...ages, "now"].map((text) => make("span", text)));
}

function moodOf({ ready, reason }) {
  if (reason === "Ready" || reason === "Idle") return "good";
  return ready || reason === "ScaledToZero" || UNDER_WAY.includes(reason) ? "warn" : "bad";
}

// Adapters that have failed are named with the cause, and the others are counted.
function adapterNotes(adapters) {
  const failed = adapters.filter((each) => each.reason), ready = adapters.filter((each) => each.state === "Ready");
  const title = ready.map((each) => each.name).join(", ");
  return [
    adapters.length > 0 && make("p.faint", `${ready.length} of ${adapters.length} adapters ready`, { title }),
    ...failed.slice(0, MOST_FAILURES).map((each) => make("p.warn", `${each.name}: ${each.reason}: ${each.message}`)),
    failed.length > MOST_FAILURES && make("p.warn", `And ${failed.length - MOST_FAILURES} more have failed.`),
  ];
}

function modelRow(model) {
  const mood = moodOf(model), running = model.requests - model.waiting;
  const rollout = model.ready && ROLLOUT[model.rollout];
  const traits = [model.task !== "generate" && model.task, model.images && "images", model.quantization].filter(Boolean);
  return make("tr", [
    make("td", [named(model), traits.length > 0 && make("span.faint", ` ${traits.join(", ")}`), adapterNotes(model.adapters)]),
    make("td", [
      make(`span.pill.${mood}`, model.reason),
      rollout && make(`span.pill.${rollout[0]}`, rollout[1]),
      model.reason !== "Ready" && make("p.faint", model.message),
      model.note && make("p.faint", model.note),
    ]),
    make("td", model.replicas.map((each) => make("div", [each.state, each.draining && ", draining", make("span.faint", ` on ${each.gpus.join(", ")}`)]))),
    make("td.number.grant", model.replicas.map((each) => make("div", size(each.grantBytes)))),
    make("td.number", [
      running > 0 && make("div", `${running} running`),
      model.waiting > 0 && make("div.warn", `${model.waiting} waiting`),
      !model.requests && make("span.faint", "none"),
    ]),
  ]);
}

// Trying a model

// Until the user touches the form, the page chooses a model that can answer.
let touched = false;
$("try").oninput = () => (touched = true);

function preselected(models, before) {
  const ready = models.filter((model) => model.ready);
  const best = ready.find(({ key }) => key === before) ?? ready.find((model) => model.replicas.length) ?? ready[0];
  return (best ?? models.find((model) => UNDER_WAY.includes(model.reason)))?.key ?? "";
}

function drawChoices(models) {
  const chosen = $("model").value;
  const choices = models.flatMap((model) => [model, ...model.adapters]);
  fill($("model"), choices.map(({ key }) => make("option", short(key), { value: key })));
  // If the chosen one has gone, none is chosen: a message must not go to another by itself.
  $("model").value = touched ? chosen : preselected(models, chosen);
  drawForm();
}

// An adapter has its model's task and state.
const modelOf = (name) => facts?.models.find((model) => [model, ...model.adapters].some(({ key }) => key === name));

function chosenModel() {
  const found = modelOf($("model").value);
  return { task: found?.task in TASKS ? found.task : "generate", images: found?.images };
}

function drawForm() {
  const { task, images } = chosenModel();
  Object.assign($("prompt"), TASKS[task].prompt);
  $("documents").hidden = $("documents").disabled = task !== "rerank";
  $("template").hidden = task !== "generate";
  $("image").hidden = !images || $("raw").checked;
  // A picture must not go to another model unseen.
  if ($("image").hidden) $("image").value = "";
}
$("raw").onchange = drawForm;
$("model").onchange = () => {
  touched = true;
  if (trial?.failedAs) clearError();
  drawForm();
};

const linesOf = (id) => $(id).value.split("\n").filter((line) => line.trim());

function post(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  return ask(path, { method: "POST", headers, body: JSON.stringify(body), signal });
}

function imagePart(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ type: "image_url", image_url: { url: reader.result } });
    reader.onerror = () => reject(new Error(`cannot read ${file.name}`));
    reader.readAsDataURL(file);
  });
}

async function* events(answer) {
  const reader = answer.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      yield JSON.parse(line.slice(6));
    }
  }
  throw new Error("the answer was cut off");
}

// The answer follows its end, unless the user has scrolled up.
function write(text) {
  const answer = $("answer"), atEnd = answer.scrollHeight - answer.scrollTop - answer.clientHeight < 8;
  answer.append(text);
  if (atEnd) answer.scrollTop = answer.scrollHeight;
}

async function converse({ model, signal, tell, since }) {
  const raw = $("raw").checked, prompt = $("prompt").value;
  const images = await Promise.all([...$("image").files].map(imagePart));
  const content = images.length ? [...images, { type: "text", text: prompt }] : prompt;
  const body = { model, max_tokens: MOST_TOKENS, temperature: 0, stream: true, stream_options: { include_usage: true } };
  Object.assign(body, raw ? { prompt } : { messages: [{ role: "user", content }] });
  let first = null, cut = false;
  for await (const { error, choices, usage } of events(await post(raw ? "v1/completions" : "v1/chat/completions", body, signal))) {
    if (error) throw new Error(error.message);
    const { text, delta, finish_reason } = choices[0] ?? {}, more = text || delta?.content || delta?.reasoning;
    cut ||= finish_reason === "length";
    if (more) {
      write(more);
      if (!first) tell(`First token after ${(first = since())}`);
    }
    if (usage) tell(`First token after ${first ?? since()} · ${usage.completion_tokens} tokens in ${since()}`);
    if (usage && cut) $("ending").textContent = `The answer was cut off at its limit of ${usage.completion_tokens} tokens.`;
  }
}

const result = (figure, text, note) => make("div.result", [make("b", figure.toFixed(3)), make("span", text), note && make("span.faint", note)]);

// Each text is shown with its cosine to the first, and the start of its vector.
async function embed({ model, signal, tell, since }) {
  const input = linesOf("prompt");
  const { data, usage } = await (await post("v1/embeddings", { model, input }, signal)).json();
  const dot = (one, other) => one.reduce((total, each, at) => total + each * other[at], 0);
  const cosine = (one, other) => dot(one, other) / Math.sqrt(dot(one, one) * dot(other, other));
  const start = (vector) => `${vector.slice(0, 3).map((each) => each.toFixed(3)).join(", ")}, …`;
  fill($("answer"), data.map(({ index, embedding }) => result(cosine(data[0].embedding, embedding), input[index], start(embedding))));
  tell(`Cosines to the first text · ${data[0].embedding.length} dimensions · ${usage.total_tokens} tokens in ${since()}`);
}

async function rerank({ model, signal, tell, since }) {
  const query = $("prompt").value, documents = linesOf("documents");
  const { results, usage } = await (await post("v1/rerank", { model, query, documents }, signal)).json();
  fill($("answer"), results.map(({ index, relevance_score }) => result(relevance_score, documents[index])));
  tell(`The best first · ${usage.total_tokens} tokens in ${since()}`);
}

const TASKS = {
  generate: { run: converse, prompt: { ariaLabel: "Message", placeholder: "Ask it something" } },
  embed: { run: embed, prompt: { ariaLabel: "Texts", placeholder: "Texts to compare, one a line" } },
  rerank: { run: rerank, prompt: { ariaLabel: "Query", placeholder: "A query" } },
};

// The latest request from the form. It is `waiting` until its first result, and `failedAs` is its model's state
// when it failed.
let trial = null;
const showTiming = (textContent, className = "faint") => Object.assign($("timing"), { textContent, className });
const stateOf = (name) => modelOf(name)?.reason ?? "gone";

function waitingFor(model) {
  if (model?.awake) return "It has the GPU, and is working on the prompt…";
  return model?.replicas.some((each) => each.hasServed) ? "Waiting for its turn…" : "Waiting for the model to start…";
}

// An error is dropped once it may no longer be true: the gateway is back, or the model's state has changed.
function followTrial(isBack) {
  if (trial?.waiting) {
    const text = waitingFor(modelOf(trial.model));
    if ($("timing").textContent !== text) showTiming(text);
  }
  if (trial?.failedAs && (isBack || (modelOf(trial.model)?.ready && trial.failedAs !== stateOf(trial.model)))) clearError();
}

function clearError() {
  trial.failedAs = null;
  showTiming("");
  if ($("answer").textContent) $("ending").textContent = "The answer broke off here.";
  else $("speaker").textContent = "";
}

function clearTrial() {
  trial?.stop();
  trial = null;
  for (const id of ["speaker", "answer", "ending", "timing"]) $(id).replaceChildren();
}

// Send keeps its place and its focus meanwhile, so the second click of a double click cannot land on Stop.
function showBusy(busy) {
  if (!busy && document.activeElement === $("stop")) $("send").focus();
  $("stop").hidden = !busy;
  $("send").ariaDisabled = busy;
}

$("send").onclick = (event) => event.detail < 2;
$("stop").onclick = () => trial.stop();

$("try").onsubmit = async (event) => {
  event.preventDefault();
  if (!$("stop").hidden) return;
  clearTrial();
  const stopping = new AbortController(), began = performance.now(), model = $("model").value;
  const own = (trial = { model, waiting: true, stop: () => stopping.abort() });
  const since = () => `${((performance.now() - began) / 1000).toFixed(2)} s`;
  const tell = (...words) => {
    own.waiting = false;
    if (own === trial) showTiming(...words);
  };
  $("speaker").textContent = short(model);
  showBusy(true);
  followTrial(false);
  await TASKS[chosenModel().task].run({ model, signal: stopping.signal, tell, since }).catch((error) => {
    if (stopping.signal.aborted) return tell("Stopped");
    own.failedAs = stateOf(model);
    tell(error instanceof TypeError ? "The connection to the gateway failed." : error.message, "faint bad");
  });
  showBusy(false);
};

$("prompt").onkeydown = $("documents").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("try").requestSubmit();
};

follow();
