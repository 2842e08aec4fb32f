/** A scripted OpenAI-compatible endpoint on loopback, which logs what it is asked. */
import { once } from 'node:events';
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { text } from 'node:stream/consumers';

export const SUBMIT = 'echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT';
/** An answer that never comes. */
export const stall = () => new Promise<never>(() => undefined);

export function toolCall(name: string, args: string, id = 'call_0') {
  return {
    role: 'assistant',
    content: '',
    tool_calls: [{ id, type: 'function', function: { name, arguments: args } }],
  };
}

export interface PolicyCall {
  path: string;
  headers: Record<string, unknown>;
  body: { model: string; messages: { role: string; content: string }[] } & Record<string, unknown>;
  /** How many replies the conversation holds already. */
  turn: number;
  /** Whether the caller hung up before the answer. */
  dropped: boolean;
}

/** A command, a whole message, or an HTTP error. */
export type Answer =
  string | { message: object; finish_reason?: string; usage?: object } | { status: number; body?: string };

/** `script` is the answers by turn, after which it submits, or a function of the call. */
export async function startPolicy(script: Answer[] | ((call: PolicyCall) => Answer | Promise<Answer>)) {
  const calls: PolicyCall[] = [];
  let isFrozen = false;
  const server = createServer(async (request, response) => {
    if (isFrozen) return;
    const sent = await text(request).catch(() => '');
    if (sent === '') return void response.writeHead(404).end();
    const body = JSON.parse(sent);
    const turn = body.messages.filter((message) => message.role === 'assistant').length;
    const call = { path: request.url, headers: request.headers, body, turn, dropped: false };
    calls.push(call);
    response.on('close', () => (call.dropped = !response.writableFinished));

    const answer = Array.isArray(script) ? (script[turn] ?? SUBMIT) : await script(call);
    if (typeof answer === 'object' && 'status' in answer)
      return void response.writeHead(answer.status).end(answer.body ?? 'scripted error');
    const reply =
      typeof answer === 'string'
        ? { message: toolCall('bash', JSON.stringify({ command: answer }), `call_${turn}`) }
        : answer;
    const {
      message,
      finish_reason = 'stop',
      usage = { prompt_tokens: 100 + 20 * turn, completion_tokens: 10 },
    } = reply as Extract<Answer, { message: object }>;
    response
      .writeHead(200, { 'content-type': 'application/json' })
      .end(JSON.stringify({ choices: [{ message, finish_reason }], usage }));
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  const url = `http://127.0.0.1:${(server.address() as AddressInfo).port}/v1`;
  return {
    url,
    calls,
    /** The `policy` of a request. */
    spec: { base_url: url, model: 'scripted' },
    /** From now on it takes requests and answers none, as a stopped process does. */
    freeze: () => void (isFrozen = true),
    close() {
      server.closeAllConnections();
      server.close();
    },
  };
}
