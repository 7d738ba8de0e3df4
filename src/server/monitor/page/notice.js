// The server's state: a word in the header and the tab's title, and a notice when it is not simply serving.

const STATES = {
  serving: { label: "serving", tone: "good" },
  connecting: { label: "connecting", tone: "plain" },
  locked: { label: "locked", tone: "plain" },
  loading: { label: "loading", tone: "warning", explain: () => "The server is loading its model." },
  paused: {
    label: "paused",
    tone: "warning",
    explain: () => "Generation is paused. Requests wait for POST /continue_generation.",
  },
  updating: {
    label: "updating",
    tone: "warning",
    explain: () => "The weights are being updated. Requests wait until the update has ended.",
  },
  asleep: {
    label: "asleep",
    tone: "warning",
    explain: ({ stats }) => `Memory is released until POST /resume_memory_occupation. ${fateOfRequests(stats)}`,
  },
  damaged: {
    label: "needs weights",
    tone: "bad",
    explain: ({ stats }) => `The engine cannot generate: ${sentence(stats.status.hindrance)} ${fateOfRequests(stats)}`,
  },
  draining: {
    label: "draining",
    tone: "warning",
    explain: () => "The server is shutting down. Open requests may finish, and new ones are refused.",
  },
  failed: { label: "failed", tone: "bad", explain: ({ stats }) => `The engine failed: ${sentence(stats.failure)}` },
  silent: { label: "not answering", tone: "bad", explain: () => "The server, or a proxy before it, is not answering." },
  unreachable: {
    label: "unreachable",
    tone: "bad",
    explain: ({ trouble }) => `The server cannot be reached: ${causeOf(trouble.error)}`,
  },
  refused: {
    label: "refused",
    tone: "bad",
    explain: ({ trouble }) => `The page gets no numbers: ${causeOf(trouble.error)}`,
  },
};

function fateOfRequests({ status }) {
  return status.paused ? "Generation is paused too, so requests wait." : "Requests are refused.";
}

// A server that fails is gone a second later, and its cause must outlast it.
function lastWords({ stats, trouble }) {
  if (!trouble || trouble.state === "locked") return "";
  if (stats?.failure) return ` Before that, the engine failed: ${sentence(stats.failure)}`;
  return stats?.state === "draining" ? " Before that, it was shutting down." : "";
}

function drawNotice() {
  const { state, stats, isLive } = feed;
  const { label, tone, explain } = STATES[state];
  const known = state === "locked" ? null : stats;
  say(byId("state"), label);
  byId("state").className = tone;
  const title = [state !== "serving" && label, known?.model, "Moebius"].filter(Boolean).join(" · ");
  say(document.querySelector("title"), title);

  const version = known?.status.weight_version ?? "default";
  say(byId("model"), (known?.model ?? "") + (version === "default" ? "" : ` · weights ${version}`));
  say(byId("uptime"), isLive ? `up ${duration(stats.now)}` : "");

  const notice = (explain?.(feed) ?? "") + lastWords(feed);
  const age = known && !isLive ? `These numbers are ${duration(Math.max(feed.ageSeconds, 1))} old.` : "";
  say(byId("notice"), notice);
  say(byId("age"), age);
  byId("banner").className = notice || age ? `card ${tone}` : "";
}
