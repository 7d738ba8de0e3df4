// The forms that ask for the API key and the admin key.

const WRONG_KEY = "That key is wrong.";
let isKeyNew = false; // typed, and not yet answered

// Empties the field. What no header could carry is no key of the server's.
function takeKey(field, problem) {
  const typed = field.value.trim();
  field.value = "";
  const isPossible = /^[!-~]+$/.test(typed);
  say(problem, isPossible ? "" : `${WRONG_KEY} A key is printable ASCII, without spaces.`);
  return isPossible ? typed : null;
}

function drawKeys() {
  const isLocked = feed.state === "locked";
  if (isLocked && apiKey.value && feed.trouble.error.key === apiKey.value) {
    say(byId("login-problem"), isKeyNew ? WRONG_KEY : "The server no longer accepts the key that this tab had.");
    apiKey.forget();
    byId("key").focus();
  }
  if (isLocked) byId("admin").close();
  if (feed.isLive && isKeyNew) {
    apiKey.keep();
    isKeyNew = false;
  }
  if (feed.isLive) say(byId("login-problem"), "");
  const opens = isLocked && byId("login").hidden;
  byId("login").hidden = !isLocked;
  if (opens) byId("key").focus();
  byId("forget").hidden = isLocked || !(apiKey.value || adminKey.value);
}

// Calls `retry` once the user has given a key.
function askForAdminKey(wasWrong, retry) {
  say(byId("admin-problem"), wasWrong ? "That is not the server's admin key." : "");
  byId("admin-form").onsubmit = (event) => {
    event.preventDefault();
    adminKey.value = takeKey(byId("admin-key"), byId("admin-problem"));
    if (!adminKey.value) return;
    byId("admin").close();
    retry();
  };
  byId("admin").showModal();
}

byId("login").onsubmit = (event) => {
  event.preventDefault();
  apiKey.value = takeKey(byId("key"), byId("login-problem"));
  isKeyNew = true;
  if (apiKey.value) feed.poll();
};

byId("admin-cancel").onclick = () => byId("admin").close();
byId("admin").onclose = () => (byId("admin-key").value = "");

// Loading the page again also drops the numbers and the conversation that the keys gave.
byId("forget").onclick = () => {
  apiKey.forget();
  adminKey.forget();
  location.reload();
};
