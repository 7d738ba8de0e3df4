// Polls /stats, and keeps what is known of the server: its last answer, its history, and why there is no newer one.

const POLL_MS = 500;
const RETRY_MS = 1000;
const LOCKED_RETRY_MS = 10_000; // the server logs each request that it denies
const LATE_MS = 3000;
const GIVE_UP_MS = 10_000;
const KEPT_SECONDS = 600;
const SAMPLES_IN_A_RATE = 4;
const SWITCHES_LISTED = 8;

// Times in milliseconds are by the wall clock, which alone goes on while a computer sleeps.
class Feed {
  stats = null;
  samples = [];
  switches = [];
  askedAt = 0; // for `stats`
  heardAt = 0;
  trouble = null; // the `state` and `error` that keep newer numbers away
  onchange = () => {};
  #timer = null;
  #request = null;

  get ageSeconds() {
    return (Date.now() - this.heardAt) / 1000;
  }

  get isLive() {
    return !this.trouble && 1000 * this.ageSeconds < POLL_MS + LATE_MS;
  }

  get state() {
    return this.isLive ? this.stats.state : (this.trouble?.state ?? "connecting");
  }

  get takesRequests() {
    return this.isLive && this.state !== "failed" && this.state !== "draining";
  }

  // Asks at once, in place of any poll that is under way or due.
  async poll() {
    clearTimeout(this.#timer);
    this.#request?.abort();
    const request = (this.#request = new AbortController());
    this.#timer = setTimeout(() => this.#fallSilent(), LATE_MS);
    let delay = POLL_MS;
    try {
      await this.#update(AbortSignal.any([request.signal, AbortSignal.timeout(GIVE_UP_MS)]));
      this.trouble = null;
    } catch (error) {
      if (request.signal.aborted) return;
      this.trouble = { state: troubleOf(error), error };
      delay = this.trouble.state === "locked" ? LOCKED_RETRY_MS : RETRY_MS;
    }
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.poll(), delay);
    this.onchange();
  }

  #fallSilent() {
    this.trouble = { state: "silent" };
    this.onchange();
  }

  async #update(signal) {
    const askedAt = Date.now();
    const read = async (since) => (await ask(`stats?since=${since}`, { signal })).json();
    let news = await read(this.stats?.now ?? 0);
    if (!news?.start_id) throw new Error("something other than the server answered");
    if (this.stats && news.start_id !== this.stats.start_id) {
      news = await read(0); // another server, with another clock
      [this.samples, this.switches] = [[], []];
    }
    this.#remember(news);
    Object.assign(this, { stats: news, askedAt, heardAt: Date.now() });
  }

  #remember(news) {
    const isRecent = ({ time }) => time > news.now - KEPT_SECONDS;
    const samples = (this.samples = this.samples.filter(isRecent));
    for (const sample of news.samples) {
      const before = samples.at(-SAMPLES_IN_A_RATE) ?? samples[0];
      const rate = (count) => (before ? (sample[count] - before[count]) / (sample.time - before.time) : 0);
      samples.push({ ...sample, generated: rate("generated_tokens"), prompt: rate("prompt_tokens") });
    }
    const switches = [...this.switches, ...news.switches];
    this.switches = switches.filter((entry, i) => isRecent(entry) || i >= switches.length - SWITCHES_LISTED);
  }
}

function troubleOf(error) {
  if (error.code === "invalid_api_key") return "locked";
  if (error.code === "model_loading") return "loading";
  if (error instanceof Refusal) return "refused";
  return error.name === "TimeoutError" ? "silent" : "unreachable";
}

const feed = new Feed();
