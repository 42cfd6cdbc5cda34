// Where the bearer token comes from: a name in development, the page that embeds this one, or OpenID Connect.

import { config, newId, parse } from "./api.js";
import { Button, Store, html } from "./ui.js";

// The chat and the console ask for different scopes, so each keeps its own tokens.
const TOKENS = `natter:tokens:${location.pathname}`;

/** A way to sign in. It has `signIn` and `signOut` if they are for this page to offer. */
class Login extends Store {
  /** Set while only the user or the operator can get a token. It is the reason, or "" if nothing went wrong. */
  obstacle = null;
  #token = null;
  #user = null;
  #pending = null;

  /** `scope` is what to ask the provider for. `developer` is who signs in if there is no login. */
  constructor(options) {
    super();
    this.options = options;
  }

  /** Waits for as long as there is none. */
  async token() {
    this.#pending ??= this.obtain().then((token) => this.#accept(token));
    return this.#pending;
  }

  /** A page serves one user. With another's token, it would send what the first has written into the other's threads. */
  #accept(token) {
    const user = userOf(token);
    this.#user ??= user;
    if (user === this.#user) return (this.#token = token);
    location.reload();
    return new Promise(() => {});
  }

  /** The gateway gave 401. With a `reason`, it did so for a new token too, and another would fare no better. */
  refused(token, reason) {
    if (token !== this.#token) return;
    this.#token = null;
    this.#pending = reason ? this.giveUp(reason) : null;
  }

  giveUp(reason) {
    this.update({ obstacle: reason });
    return new Promise(() => {});
  }
}

class Development extends Login {
  async obtain() {
    const name = new URLSearchParams(location.search).get("sender") || this.options.developer || (localStorage.sender ??= `web-${newId()}`);
    return encodeURIComponent(name);
  }
}

class Embedded extends Login {
  obtain() {
    const origins = [...new Set([location.origin, ...config.allowed_origins])];
    const ask = () => origins.forEach((origin) => parent.postMessage({ type: "natter:token-request" }, origin));
    return new Promise((resolve) => {
      const asking = setInterval(ask, 2000); // the other page may not be listening yet
      addEventListener("message", function receive({ source, origin, data }) {
        if (source !== parent || !origins.includes(origin) || data?.type !== "natter:token") return;
        clearInterval(asking);
        removeEventListener("message", receive);
        resolve(String(data.token));
      });
      ask();
    });
  }
}

/** The authorization code flow with PKCE, as a public client. Tokens last as long as the tab. */
class OpenId extends Login {
  #client = { client_id: config.client_id };
  #home = location.origin + location.pathname;
  #hasStarted = false;

  async obtain() {
    const kept = parse(sessionStorage.getItem(TOKENS));
    const isFirst = !this.#hasStarted;
    this.#hasStarted = true;
    try {
      if (isFirst && new URLSearchParams(location.search).has("state")) return await this.#redeem();
      if (isFirst && kept) return kept.access_token;
      if (kept?.refresh_token) return await this.#refresh(kept);
      return this.giveUp(kept ? "Your session has ended." : "");
    } catch (error) {
      return this.giveUp(error.error_description ?? error.error ?? error.message);
    }
  }

  async signIn() {
    try {
      const { oauth, server } = await this.#provider();
      const [verifier, state] = [oauth.generateRandomCodeVerifier(), oauth.generateRandomState()];
      sessionStorage.setItem("natter:signing-in", JSON.stringify({ verifier, state, hash: location.hash }));
      leaveFor(server.authorization_endpoint, {
        ...config.login_parameters,
        ...this.#client,
        response_type: "code",
        redirect_uri: this.#home,
        scope: this.options.scope ?? config.scope,
        state,
        code_challenge: await oauth.calculatePKCECodeChallenge(verifier),
        code_challenge_method: "S256",
      });
    } catch (error) {
      this.giveUp(`The login provider cannot be used: ${error.message}`);
    }
  }

  async signOut() {
    const { id_token } = parse(sessionStorage.getItem(TOKENS)) ?? {};
    this.giveUp(""); // the page is no longer drawn, and so keeps nothing more
    forget();
    const exit = (await this.#provider().catch(() => null))?.server.end_session_endpoint;
    const hint = id_token && { id_token_hint: id_token };
    if (exit) leaveFor(exit, { ...this.#client, ...hint, post_logout_redirect_uri: this.#home });
    else location.assign(this.#home);
  }

  async #redeem() {
    const [answer, begun] = [new URL(location), parse(sessionStorage.getItem("natter:signing-in"))];
    sessionStorage.removeItem("natter:signing-in");
    history.replaceState(null, "", this.#home + (begun?.hash ?? ""));
    if (!begun) throw new Error("This sign-in was not begun in this tab.");
    const { oauth, server, options } = await this.#provider();
    const code = oauth.validateAuthResponse(server, this.#client, answer, begun.state);
    const grant = [server, this.#client, oauth.None(), code, this.#home, begun.verifier, options];
    const response = await oauth.authorizationCodeGrantRequest(...grant);
    return keep(await oauth.processAuthorizationCodeResponse(server, this.#client, response));
  }

  async #refresh(kept) {
    const { oauth, server, options } = await this.#provider();
    const response = await oauth.refreshTokenGrantRequest(server, this.#client, oauth.None(), kept.refresh_token, options);
    return keep({ ...kept, ...(await oauth.processRefreshTokenResponse(server, this.#client, response)) });
  }

  async #provider() {
    const [oauth, issuer] = [await import("../vendor/oauth.js"), new URL(config.issuer)];
    // The gateway allows http:// only on loopback.
    const options = { [oauth.allowInsecureRequests]: issuer.protocol === "http:", signal: AbortSignal.timeout(20_000) };
    const server = await oauth.processDiscoveryResponse(issuer, await oauth.discoveryRequest(issuer, options));
    return { oauth, server, options };
  }
}

class Unset extends Login {
  obtain() {
    return this.giveUp("This page has no way to sign in. Set gateway.page.client_id.");
  }
}

export function chooseLogin(options = {}) {
  if (config.development) return new Development(options);
  if (parent !== window) return new Embedded(options);
  return config.client_id ? new OpenId(options) : new Unset(options);
}

/** What to show in place of the page while `login.obstacle` is set. */
export function SignIn({ login, title }) {
  return html`<main class="gate">
    <img src=${new URL("icon.svg", import.meta.url)} alt="" width="56" height="56" />
    <h1>${title}</h1>
    ${login.obstacle && html`<p role="alert">${login.obstacle}</p>`}
    ${login.signIn
      ? html`<${Button} class="primary" onClick=${() => login.signIn()}>Sign in<//>`
      : html`<${Button} onClick=${() => location.reload()}>Try again<//>`}
  </main>`;
}

/** Unverified, and only for telling two tokens' users apart. Null for what is no JWT. */
function userOf(token) {
  try {
    return JSON.stringify(parse(atob(token.split(".")[1].replaceAll("-", "+").replaceAll("_", "/")))[config.user_claim]) ?? null;
  } catch {
    return null;
  }
}

function keep(tokens) {
  sessionStorage.setItem(TOKENS, JSON.stringify(tokens));
  return tokens.access_token;
}

function forget() {
  for (const storage of [sessionStorage, localStorage]) {
    for (const key of Object.keys(storage)) if (key.startsWith("natter:")) storage.removeItem(key);
  }
}

function leaveFor(address, parameters) {
  const url = new URL(address);
  for (const [name, value] of Object.entries(parameters)) url.searchParams.set(name, value);
  location.assign(url);
}
