import { once } from 'node:events';
import { connect } from 'node:net';
import { EnvHttpProxyAgent, request } from 'undici';
import { z } from 'zod';
import { InputError, messageOf } from '../../core/errors';
import { jsonOrNull } from '../../core/parse';
import { WorkClock } from '../../system/work-clock';

// A generation can take far longer than the five minutes after which fetch gives up. Callers set their own limits.
// HTTP_PROXY is left out: plain HTTP is how a cluster's own engines are reached, which a proxy for downloads cannot.
export const dispatcher = new EnvHttpProxyAgent({
  httpProxy: '',
  headersTimeout: 0,
  bodyTimeout: 0,
  maxResponseSize: 256 * 2 ** 20,
});

const PROBE_MS = 3000;

export interface HttpReply {
  status: number;
  text: string;
  retryAfterMs: number;
}

/** GETs `url`, or POSTs `body` as JSON. Redirects are not followed, so a key goes only where it was meant to. */
export async function call(
  url: string,
  key: string | undefined,
  body: object | undefined,
  signal: AbortSignal,
  headers: Record<string, string> = {},
  method: 'GET' | 'POST' | 'DELETE' = body ? 'POST' : 'GET',
): Promise<HttpReply> {
  const reply = await request(url, {
    method,
    headers: {
      ...headers,
      'content-type': 'application/json',
      ...(key !== undefined && { authorization: `Bearer ${key}` }),
    },
    body: body && JSON.stringify(body),
    dispatcher,
    signal,
  });
  const text = await reply.body.text();
  // Some servers quote the key that they refuse, and errors are kept in the workflow history.
  const safe = key !== undefined && reply.statusCode >= 300 ? text.replaceAll(key, '[key]') : text;
  return {
    status: reply.statusCode,
    text: safe,
    retryAfterMs: 1000 * (Number(reply.headers['retry-after']) || 0),
  };
}

const failed = z.object({
  error: z.union([
    z.string().min(1),
    z.looseObject({}).refine((error) => Object.values(error).some(Boolean)),
  ]),
});
/** Where servers put an error once they have sent their status. What was sampled before it is left out. */
const lateErrorSchema = z.union([
  failed,
  // Gemini's errors come in a list.
  z.tuple([failed]),
  z.looseObject({ object: z.literal('error') }),
  z.object({ choices: z.tuple([failed], z.unknown()) }),
  z.object({
    meta_info: z.object({ finish_reason: z.looseObject({ status_code: z.int().min(400) }) }),
  }),
]);

/** The error that an answer holds, whatever its status. */
export function errorIn(answer: HttpReply): HttpReply | undefined {
  if (answer.status >= 300) return answer;
  // Spares a generation, which can be megabytes, from being parsed twice.
  if (!/"(error|status_code)"/.test(answer.text)) return undefined;
  const { data } = lateErrorSchema.safeParse(jsonOrNull(answer.text));
  return data && { ...answer, text: JSON.stringify(data) };
}

/** Whether the server is running: any answer will do, and one that is stopped or gone gives none. */
export async function answers(url: string, key: string | undefined, signal: AbortSignal): Promise<boolean> {
  const clock = new WorkClock();
  const expiry = clock.signalAfter(PROBE_MS);
  try {
    await call(url, key, undefined, AbortSignal.any([signal, expiry]));
    return true;
  } catch {
    signal.throwIfAborted();
    return false;
  } finally {
    clock.stop();
  }
}

export const withoutTrailingSlash = (url: string): string => url.replace(/\/+$/, '');

/** The key that the operator has tied to this endpoint or to a path above it. A request cannot steer it anywhere else. */
export function keyFor(baseUrl: string, keys: Record<string, string>): string | undefined {
  const normal = (url: string): string => `${withoutTrailingSlash(new URL(url).href)}/`;
  if (/%2f|%5c|%2e/i.test(baseUrl)) return undefined;
  const [match] = Object.entries(keys)
    .filter(([endpoint]) => normal(baseUrl).startsWith(normal(endpoint)))
    .sort(([a], [b]) => b.length - a.length);
  const key = match && process.env[match[1]]?.trim();
  return key === '' ? undefined : key;
}

/** Fails fast on a wrong address, before any sandbox is made. */
export async function assertReachable(baseUrl: string): Promise<void> {
  const { hostname, port, protocol } = new URL(baseUrl);
  // The address may be one that only the proxy can reach.
  if (protocol === 'https:' && (process.env.https_proxy ?? process.env.HTTPS_PROXY)) return;
  const socket = connect({
    host: hostname.replace(/^\[|\]$/g, ''),
    port: Number(port) || (protocol === 'https:' ? 443 : 80),
  });
  try {
    await once(socket, 'connect', { signal: AbortSignal.timeout(10_000) });
  } catch (error) {
    throw new InputError(
      `Cannot reach the policy endpoint ${baseUrl} (${messageOf(error)}). Start the server, or correct --base-url.`,
    );
  } finally {
    socket.destroy();
  }
}
