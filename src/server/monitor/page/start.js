// Starts the feed, and draws everything again whenever it has news or grows older.

const AGING_MS = 1000;

function draw() {
  drawNotice();
  drawKeys();
  byId("board").hidden = feed.stats === null || feed.state === "locked";
  if (byId("board").hidden) return;
  drawBoard();
  drawPins();
  drawChat();
}

feed.onchange = draw;
setInterval(() => feed.isLive || draw(), AGING_MS);

// A hidden tab's timers are slowed or stopped.
document.onvisibilitychange = () => {
  if (document.hidden) return;
  draw();
  feed.poll();
};

feed.poll();
