// The numbers, charts and switches that the feed holds.

const view = { now: 0, span: 60, pointer: null, frozenAt: null };

function drawLoadChart(shown, switches) {
  const { status, switching } = feed.stats;
  const thresholds = status.pinned ? null : feed.stats.thresholds;
  const load = ({ running, waiting }) => running + waiting;
  const peak = Math.max(0, ...shown.map(load));

  const chart = new Chart(byId("load-chart"), view, Math.max(4, 1.15 * (thresholds?.high ?? 0), 1.1 * peak));
  chart.drawLayouts(shown);
  chart.drawSeries(shown, load, "waiting");
  chart.drawSeries(shown, ({ running }) => running);
  chart.drawSwitches(switches);
  if (thresholds) {
    chart.drawThreshold("ep", thresholds.high, `to EP above ${whole(thresholds.high)}`);
    chart.drawThreshold("tp", thresholds.low, `to TP below ${whole(thresholds.low)}`);
  } else if (status.pinned && status.layout !== "switching") {
    chart.drawCaption(status.layout, `${switching ? "pinned" : "fixed"} to ${layoutName(status.layout)}`);
  }
  const describe = (at) => `${whole(at.running)} running, ${whole(at.waiting)} waiting, ${layoutName(at.layout)}`;
  chart.drawReadout(shown, describe);
  chart.describe(`Requests over ${duration(view.span)}: at most ${whole(peak)}. Switches: ${switches.length}.`);
}

function drawRateChart(kind, shown) {
  const rateOf = (sample) => sample[kind];
  const peak = Math.max(0, ...shown.map(rateOf));
  const chart = new Chart(byId(`${kind}-chart`), view, Math.max(10, peak));
  chart.drawLayouts(shown);
  chart.drawSeries(shown, rateOf);
  chart.drawReadout(shown, (sample) => whole(rateOf(sample)));
  chart.describe(`The rate of ${kind} tokens over ${duration(view.span)}: at most ${whole(peak)} a second.`);
  say(byId(`${kind}-rate`), whole(feed.samples.at(-1)?.[kind] ?? 0));
}

function drawCharts() {
  if (byId("board").hidden) return;
  view.now = feed.stats.now;
  view.frozenAt = feed.isLive ? null : feed.heardAt;
  const isShown = ({ time }) => time >= view.now - view.span;
  const shown = feed.samples.filter(isShown);
  drawLoadChart(shown, feed.switches.filter(isShown));
  drawRateChart("generated", shown);
  drawRateChart("prompt", shown);
}

function drawRanks({ status, kv_share_by_rank: shares }) {
  const list = byId("ranks");
  if (list.children.length !== shares.length) {
    const cells = (rank) => [element("span", "", `rank ${rank}`), element("div", "gauge"), element("span", "share")];
    list.replaceChildren(...shares.map((_, rank) => element("li", "rank", ...cells(rank))));
  }
  list.className = status.layout;
  shares.forEach((share, rank) => {
    const [, gauge, label] = list.children[rank].children;
    const percent = `${(100 * share).toFixed(1)}%`;
    gauge.style.setProperty("--share", percent);
    say(label, percent);
  });
  say(byId("kv-pages"), `${whole(status.kv_pages_used)} of ${whole(status.kv_pages_total)} pages`);
}

function switchItem({ report }) {
  const { from, to } = report;
  const megabytes = (report.weight_bytes + report.kv_bytes) / 1e6;
  const moved = megabytes < 1000 ? `${megabytes.toFixed(1)} MB` : `${(megabytes / 1000).toFixed(2)} GB`;
  const cost = [counted(report.requests, "request"), moved, `${(1000 * report.total_seconds).toFixed(1)} ms`];
  return element(
    "li",
    to,
    element("strong", "", from === to ? `back to ${layoutName(to)}` : `${layoutName(from)} → ${layoutName(to)}`),
    element("span", "reason", report.reason),
    element("span", "ago"),
    element("span", "cost", cost.join(" · ")),
  );
}

// An item is made once, so that its text can be selected.
function drawSwitchList() {
  const list = byId("switches");
  const items = feed.switches.slice(-SWITCHES_LISTED).map((entry) => {
    entry.item ??= switchItem(entry);
    say(entry.item.querySelector(".ago"), `${duration(feed.stats.now + feed.ageSeconds - entry.time)} ago`);
    return entry.item;
  });
  if (list.firstChild !== items.at(-1)) list.replaceChildren(...items.reverse());
  byId("no-switches").hidden = items.length > 0;
}

function drawBoard() {
  const { status } = feed.stats;
  byId("board").classList.toggle("stale", !feed.isLive);
  say(byId("layout"), layoutName(status.layout));
  byId("layout").className = status.layout;
  for (const count of ["running", "waiting", "preemptions"]) say(byId(count), whole(status[count]));
  say(byId("switch-count"), whole(status.switches));
  drawRanks(feed.stats);
  drawSwitchList();
  drawCharts();
}

for (const button of byId("spans").children) {
  button.onclick = () => {
    view.span = Number(button.value);
    press(byId("spans"), button.value);
    drawCharts();
  };
}

for (const svg of document.querySelectorAll(".chart")) {
  svg.onpointerdown = svg.onpointermove = svg.onpointerleave = ({ type, clientX }) => {
    view.pointer = type === "pointerleave" ? null : { svg, x: clientX - svg.getBoundingClientRect().left };
    drawCharts();
  };
}
addEventListener("resize", drawCharts);
