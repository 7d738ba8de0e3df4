//! Requests to the hub: who is shown the token, and what is tried again, and when.

use std::error::Error;
use std::thread::sleep;
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};
use reqwest::blocking::{Client, Response};
use reqwest::{Url, redirect};

use super::Hub;
use crate::Result;

pub const POLL: Duration = Duration::from_millis(100);

const MAX_REDIRECTS: usize = 10;
const MAX_WAIT: Duration = Duration::from_secs(600);
const RETRIES: usize = 6;
const DOUBTFUL_RETRIES: usize = 2;
const BACKOFF: ExponentialBuilder =
    ExponentialBuilder::new().with_min_delay(Duration::from_millis(250)).with_max_times(RETRIES).with_jitter();

pub type Attempt<T> = std::result::Result<T, Failure>;

#[derive(Default)]
pub struct Failure {
    reason: String,
    /// How many failures in a row are worth another try, if this is the last of them.
    retries: usize,
    /// What the server asked for.
    wait: Option<Duration>,
    unreachable: bool,
}

impl Failure {
    pub fn passing(error: &dyn Error) -> Self {
        Self { reason: root_cause(error), retries: RETRIES, ..Self::default() }
    }

    pub fn doubtful(reason: &str) -> Self {
        Self { reason: reason.to_owned(), retries: DOUBTFUL_RETRIES, ..Self::default() }
    }

    pub fn doubtful_if_unreachable(self) -> Self {
        if self.unreachable { Self::doubtful(&self.reason) } else { self }
    }

    fn refusal(response: &Response) -> Self {
        let status = response.status().as_u16();
        let code = header(response, "x-error-code").or(response.status().canonical_reason()).unwrap_or_default();
        let retries = if matches!(status, 408 | 429 | 500..) { RETRIES } else { 0 };
        Self { reason: format!("HTTP {status} {code}"), retries, wait: requested_wait(response), unreachable: false }
    }
}

/// What `?` passes on, such as a full disk, is final.
impl<E: Into<Box<dyn Error + Send + Sync>>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self { reason: error.into().to_string(), ..Self::default() }
    }
}

pub struct Session<'a> {
    pub hub: &'a Hub,
    home: Url,
    client: Client,
}

impl<'a> Session<'a> {
    pub fn new(hub: &'a Hub) -> Result<Self> {
        let mut agent = format!("moebius/{}", env!("CARGO_PKG_VERSION"));
        if !hub.origin.items().is_empty() {
            agent += &format!("; origin/{}", hub.origin.text()?);
        }
        let timeout = Duration::from_secs(hub.timeout_seconds.into());
        let builder = Client::builder().user_agent(agent).timeout(timeout).redirect(redirect::Policy::none());
        Ok(Self { hub, home: hub.url("")?, client: builder.build().map_err(|error| root_cause(&error))? })
    }

    /// A successful response. Redirects are followed here because `reqwest` gives the token to another host as soon as
    /// that host redirects to itself.
    pub fn get(&self, url: &Url, range: Option<&str>) -> Attempt<Response> {
        let mut url = url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = self.client.get(url.clone()).header("accept-encoding", "identity");
            if url.origin() == self.home.origin() && !self.hub.token.items().is_empty() {
                request = request.bearer_auth(self.hub.token.text()?);
            }
            if let Some(range) = range {
                request = request.header("range", range);
            }
            let response = request.send().map_err(|error| {
                let unreachable = error.is_connect() || error.is_timeout() || error.is_builder();
                Failure { unreachable, ..Failure::passing(&error.without_url()) } // a signed URL is a secret
            })?;
            match header(&response, "location") {
                Some(location) if response.status().is_redirection() => url = url.join(location)?,
                _ if response.status().is_success() => return Ok(response),
                _ => return Err(Failure::refusal(&response)),
            }
        }
        Err("the hub redirects without end".into())
    }

    /// `progress` says how far the job has come, or fails to call it off. Coming further than ever before earns a fresh
    /// set of tries.
    pub fn retry<T>(
        &self,
        job: &str,
        mut attempt: impl FnMut() -> Attempt<T>,
        progress: impl Fn() -> Result<u64>,
    ) -> Result<T> {
        let mut furthest = progress()?;
        let mut delays = BACKOFF.build().enumerate();
        loop {
            let Failure { reason, retries, wait, .. } = match attempt() {
                Ok(answer) => return Ok(answer),
                Err(failure) => failure,
            };
            let reached = progress()?;
            if reached > furthest {
                (furthest, delays) = (reached, BACKOFF.build().enumerate());
            }
            let Some((_, delay)) = delays.next().filter(|&(tried, _)| self.hub.retries && tried < retries) else {
                return Err(reason.into());
            };
            let wait = wait.unwrap_or(delay);
            if wait > MAX_WAIT {
                return Err(format!("{reason}, and the hub asks for a wait of {} s", wait.as_secs()).into());
            }
            self.hub.warn(&format!("{job}: {reason}; trying again in {:.1} s", wait.as_secs_f64()));
            let end = Instant::now() + wait;
            while Instant::now() < end {
                progress()?;
                sleep(POLL);
            }
        }
    }
}

pub fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// From `Link: <URL>; rel="next"`.
pub fn next_page(response: &Response) -> Option<Url> {
    let values = response.headers().get_all("link").iter().filter_map(|value| value.to_str().ok());
    let mut links = values.flat_map(|value| value.split('<')).filter_map(|link| link.split_once('>'));
    let (target, _) = links.find(|(_, parameters)| parameters.replace('"', "").contains("rel=next"))?;
    response.url().join(target).ok()
}

/// From `Retry-After`, in seconds or as a date, or from the hub's own `RateLimit: "api";r=0;t=55`.
fn requested_wait(response: &Response) -> Option<Duration> {
    let Some(after) = header(response, "retry-after") else {
        let limit = header(response, "ratelimit").filter(|_| response.status() == 429)?;
        let seconds: u32 = limit.split([';', ',']).find_map(|part| part.trim().strip_prefix("t="))?.parse().ok()?;
        return Some(Duration::from_secs(u64::from(seconds) + 1)); // it is rounded down
    };
    after.parse().map(Duration::from_secs).ok().or_else(|| {
        let date = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(after).ok()?;
        date.duration_since(jiff::Timestamp::now()).try_into().ok()
    })
}

fn root_cause(error: &dyn Error) -> String {
    std::iter::successors(Some(error), |&cause| cause.source()).last().unwrap_or(error).to_string()
}
