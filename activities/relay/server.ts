/**
 * The relay's end in the sandbox. It runs there alone, so it imports nothing but Node.
 *
 * It takes a program's HTTP requests, passes each to whichever worker has linked up last, and keeps the connection alive until
 * an answer comes. What it says is no more trusted than the policy.
 */
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { createServer, type IncomingMessage, type ServerResponse } from 'node:http';
import { createServer as createTcpServer, type AddressInfo, type Server, type Socket } from 'node:net';
import { createInterface } from 'node:readline';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Answer, FromRelay, Hold, RelayConfig } from './protocol';

interface Call {
  id: string;
  path: string;
  headers: Record<string, string>;
  body: Buffer;
  arrivedAt: number;
  /** Unset once the program has hung up. The call goes on, for its retry to take over. */
  response?: ServerResponse | undefined;
  answer?: Answer;
}

const TICK_MS = 250;
/** Errors that come sooner than this keep their status. Clients rarely give up on less silence. */
const KEEP_ALIVE_MS = 4000;
const EVENTS = 'text/event-stream';
/** White space may come before any JSON. */
const UNSTREAMED: Hold = { opening: '', beat: '\n' };

const config = JSON.parse(readFileSync(0, 'utf8')) as RelayConfig;
const calls = new Map<string, Call>();
let link: Socket | undefined;
/** The time since the first call in which none was waiting. */
let ownMs: number | undefined;

const unanswered = (): Call[] => [...calls.values()].filter(({ answer }) => !answer);
const lineOf = (frame: FromRelay): string => `${JSON.stringify(frame)}\n`;

function forward({ id, path, headers, body, arrivedAt }: Call): void {
  const waited_ms = performance.now() - arrivedAt;
  link?.write(
    Buffer.concat([
      Buffer.from(lineOf({ type: 'call', id, path, headers, waited_ms, bytes: body.length })),
      body,
    ]),
  );
}

function fieldsOf(body: Buffer): Record<string, unknown> {
  try {
    return { ...(JSON.parse(body.toString()) as object) };
  } catch {
    return {};
  }
}

/** Some programs shuffle their metadata when they retry. */
const contentOf = ({ path, body }: Call): string =>
  JSON.stringify([path, { ...fieldsOf(body), metadata: null, client_metadata: null }]);

function holdOf({ id, path }: Call): Hold | undefined {
  const hold = config.holds[path];
  return hold && { opening: hold.opening.replace('{id}', id), beat: hold.beat.replace('{id}', id) };
}

function begin(response: ServerResponse, status: number, hold: Hold | undefined): void {
  response.writeHead(status, { 'content-type': hold ? EVENTS : 'application/json' });
  if (hold) response.write(hold.opening);
}

function deliver(call: Call): void {
  const { response, answer } = call;
  if (!response || !answer) return;
  calls.delete(call.id);
  if (response.headersSent) return void response.end(answer.late ?? answer.body);
  begin(response, answer.status, answer.streamed ? holdOf(call) : undefined);
  response.end(answer.body);
}

function keepAlive(call: Call, response: ServerResponse): void {
  let hold: Hold | undefined;
  const timer = setInterval(() => {
    if (response.writableEnded) return;
    if (!response.headersSent) {
      hold = fieldsOf(call.body).stream === true ? holdOf(call) : undefined;
      begin(response, 200, hold);
    }
    response.write((hold ?? UNSTREAMED).beat);
  }, KEEP_ALIVE_MS);
  response.on('close', () => {
    clearInterval(timer);
    if (call.response === response) call.response = undefined;
  });
}

/** In a form that the clients of all three APIs read. */
function refuse(response: ServerResponse, status: number, type: string, message: string): void {
  begin(response, status, undefined);
  response.end(JSON.stringify({ type: 'error', error: { type, message } }));
}

function hasRoomFor({ body }: Call): boolean {
  const { calls: most, allBytes } = config.limits;
  const fits = (): boolean =>
    calls.size < most &&
    [...calls.values()].reduce((sum, call) => sum + call.body.length, body.length) <= allBytes;
  for (const call of calls.values()) if (call.answer && !fits()) calls.delete(call.id);
  return fits();
}

async function take(request: IncomingMessage, response: ServerResponse): Promise<void> {
  const { authorization, 'x-api-key': key, ...others } = request.headers;
  if (authorization !== `Bearer ${config.key}` && key !== config.key)
    return refuse(
      response,
      401,
      'authentication_error',
      'Send the key in OPENAI_API_KEY or ANTHROPIC_API_KEY.',
    );
  const chunks: Buffer[] = [];
  let size = 0;
  for await (const chunk of request as AsyncIterable<Buffer>)
    if ((size += chunk.length) <= config.limits.bytes) chunks.push(chunk);
  if (size > config.limits.bytes)
    return refuse(response, 413, 'request_too_large', `A request may have ${config.limits.bytes} bytes.`);

  const fresh: Call = {
    id: randomUUID(),
    path: (request.url ?? '').replace(/\?.*/, '').replace(/^(\/+v1)*\/*/, '/'),
    headers: Object.fromEntries(Object.entries(others).map(([name, value]) => [name, String(value)])),
    body: Buffer.concat(chunks),
    arrivedAt: performance.now(),
  };
  // A retry can overtake the hang-up before it. If none follows, the program wants two samples.
  if ([...calls.values()].some((old) => old.response && old.body.equals(fresh.body))) await sleep(TICK_MS);
  if (response.destroyed) return;
  const call =
    [...calls.values()].find((old) => !old.response && contentOf(old) === contentOf(fresh)) ?? fresh;
  if (call === fresh) {
    if (!hasRoomFor(fresh)) return refuse(response, 429, 'rate_limit_error', 'Too many calls are under way.');
    ownMs ??= 0;
    calls.set(call.id, call);
    forward(call);
  }
  call.response = response;
  keepAlive(call, response);
  deliver(call);
}

/** A worker's first line is the secret and what it wants. */
function attend(socket: Socket): void {
  socket.setNoDelay().on('error', () => undefined);
  const lines = createInterface({ input: socket }).on('error', () => undefined);
  lines.once('line', (first) => {
    if (first === `${config.secret} quit`) process.exit(0);
    if (first === `${config.secret} abandoned`) return void socket.end(`${[...calls.keys()].join(' ')}\n`);
    if (first !== `${config.secret} link`) return void socket.destroy();
    link?.destroy();
    link = socket;
    socket.write(lineOf({ type: 'hello', version: 1, own_ms: ownMs ?? 0 }));
    unanswered().forEach(forward);
    lines.on('line', (line) => {
      // A worker that died may have left half a line, and then the call goes to the next one.
      const { id, ...answer } = fieldsOf(Buffer.from(line, 'base64')) as Partial<Answer & { id: string }>;
      if (id === undefined) return void socket.destroy();
      const call = calls.get(id);
      if (call) deliver(Object.assign(call, { answer }));
    });
  });
}

async function listen(server: Server): Promise<number> {
  await once(server.listen(0, '127.0.0.1'), 'listening');
  return (server.address() as AddressInfo).port;
}

let tickedAt = performance.now();
setInterval(() => {
  // A longer gap means that the sandbox stood still.
  const passedMs = Math.min(performance.now() - tickedAt, 4 * TICK_MS);
  tickedAt = performance.now();
  if (ownMs !== undefined && unanswered().length === 0) ownMs += passedMs;
}, TICK_MS);

// Closing an idle connection would race with the program's next request on it.
const http = createServer(
  { noDelay: true, requestTimeout: 0, keepAliveTimeout: 0 },
  (request, response) => void take(request, response).catch(() => response.destroy()),
);
void Promise.all([listen(http), listen(createTcpServer(attend))]).then((ports) =>
  console.log(`listening ${ports.join(' ')}`),
);
