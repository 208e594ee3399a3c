// Sends the model calls of a Node program to resay, since `fetch` and `https` use no proxy.
// Node loads this file through NODE_OPTIONS.
"use strict";

const http = require("node:http");
const https = require("node:https");
const { syncBuiltinESMExports } = require("node:module");
const { urlToHttpOptions } = require("node:url");

const run = JSON.parse(process.env.RESAY_RUN || "null");

/** The URL at which resay takes a request, if it is one for resay. */
function atResay(address, method = "GET") {
  let url;
  try {
    url = new URL(address);
  } catch {
    return null; // the program's own client says what is wrong with it
  }
  const scheme = url.protocol.slice(0, -1);
  const port = url.port || (scheme === "https" ? 443 : 80);
  if (!scheme.startsWith("http") || url.href.startsWith(run.url)) return null;
  const byHost = new RegExp(`^(${run.hosts})$`).test(`${url.hostname.replace(/[[\]]/g, "")}:${port}`);
  const mayGoByPath = scheme === "http" || (run.sealed && method.toUpperCase() === "POST");
  if (!byHost && !(mayGoByPath && new RegExp(run.paths).test(url.pathname))) return null;
  return `${run.url}/${scheme}/${url.hostname}:${port}${url.pathname}${url.search}`;
}

/** A client with a proxy agent finds resay by itself, or has a proxy that its author chose. */
function keepsItsWay(agent) {
  return !run.sealed && /proxy/i.test(agent?.constructor?.name ?? "");
}

function patchFetch() {
  const send = globalThis.fetch;
  globalThis.fetch = function fetch(input, init) {
    const url = atResay(input?.url ?? input, init?.method ?? input?.method);
    if (!url || keepsItsWay(init?.dispatcher)) return send(input, init);
    const { dispatcher: _unused, ...rest } = init ?? {};
    return send(input?.url ? new Request(url, input) : url, rest);
  };
}

function patchRequests(library, protocol, sendPlain) {
  const send = library.request;
  library.request = function request(...given) {
    const rest = given.filter((each) => typeof each === "function");
    const options = Object.assign({}, ...given.filter((each) => !rest.includes(each)).map(asOptions));
    const host = options.hostname || options.host || "localhost";
    const origin = `${options.protocol ?? protocol}//${host.includes(":") ? `[${host}]` : host}`;
    const path = options.path ?? "/";
    const isPlain = path.startsWith("/") && !options.socketPath && !keepsItsWay(options.agent);
    const url = isPlain && atResay(`${origin}:${options.port ?? ""}${path}`, options.method);
    if (!url) return send.apply(this, given);
    const { agent, createConnection, lookup, defaultPort, host: _host, ...kept } = options;
    return sendPlain({ ...kept, ...asOptions(url) }, ...rest);
  };
  library.get = (...given) => library.request(...given).end();
}

function asOptions(given) {
  return typeof given === "string" || given instanceof URL ? urlToHttpOptions(new URL(given)) : given;
}

if (run) {
  if (globalThis.fetch) patchFetch();
  patchRequests(https, "https:", http.request);
  patchRequests(http, "http:", http.request);
  syncBuiltinESMExports();
}
