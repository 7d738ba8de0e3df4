// The buttons that pin a layout, and what became of the last press.

const PIN_GIVE_UP_MS = 30_000;
const READING_MS = 8000;

// The last press, until it has its way or its failure is no longer news: { wish, startId, error, failedAt, pages }.
let pin = null;

const pinName = (wish) => (wish === "auto" ? "Auto" : layoutName(wish));

// Null in mid-switch, when the status does not say where to.
function pinOf({ pinned, layout }) {
  if (!pinned) return "auto";
  return layout === "switching" ? null : layout;
}

async function sendPin(wish) {
  const sent = (pin = { wish, startId: feed.stats.start_id });
  const key = adminKey.value ?? apiKey.value;
  drawPins();
  try {
    await ask("layout", { body: { layout: wish }, key, signal: AbortSignal.timeout(PIN_GIVE_UP_MS) });
    adminKey.keep();
    if (pin === sent) pin = null;
  } catch (error) {
    if (error.code === "switch_refused") adminKey.keep();
    if (error.code !== "invalid_admin_key") {
      Object.assign(sent, { error, failedAt: Date.now() });
    } else if (pin === sent) {
      pin = null;
      askForAdminKey(adminKey.value !== null, () => sendPin(wish));
      adminKey.forget();
    }
  }
  drawPins();
  feed.poll();
}

// A failure stays while its cause can be seen. One whose cause cannot be seen stays long enough to be read.
function isStillNews({ error, failedAt }) {
  const { state, status } = feed.stats;
  if (feed.askedAt < failedAt) return true; // these numbers may be from before the cause
  if (error.code === "control_disabled" || isWrongAddress(error)) return true;
  if (error.code === "switch_refused") {
    pin.pages ??= status.kv_pages_used;
    if (state === "asleep") return true;
    if (status.kv_pages_used === 0) return false;
    if (pin.pages > 0 && status.kv_pages_used >= pin.pages) return true;
  }
  return Date.now() - failedAt < READING_MS;
}

function pinProblem({ wish, error }) {
  const isRefused = error instanceof Refusal;
  return `${pinName(wish)} ${isRefused ? "was refused" : "was not confirmed"}: ${causeOf(error)}`;
}

function whoChooses({ switching, status, kv_share_by_rank: ranks }) {
  if (!switching) return "fixed by --no-switching";
  if (status.pinned) return "pinned";
  return ranks.length === 1 ? "one rank, so no policy" : "chosen by the policy";
}

function drawPins() {
  const { stats, takesRequests } = feed;
  const current = pinOf(stats.status);
  // A refusal is only hidden while the server is out of reach, since its cause may outlast that.
  const isMoot = pin && (pin.startId !== stats.start_id || !(takesRequests || pin.error instanceof Refusal));
  if (isMoot || (pin?.error && (pin.wish === current || !isStillNews(pin)))) pin = null;

  const awaited = pin && !pin.error && pin.wish !== current ? pin.wish : null;
  press(byId("pins"), current);
  for (const button of byId("pins").children) {
    button.disabled = !takesRequests || !stats.switching;
    button.classList.toggle("awaited", button.value === awaited);
  }
  say(byId("chooser"), awaited ? `asking for ${pinName(awaited)}…` : whoChooses(stats));
  say(byId("pin-problem"), pin?.error && takesRequests ? pinProblem(pin) : "");
}

for (const button of byId("pins").children) button.onclick = () => sendPin(button.value);
