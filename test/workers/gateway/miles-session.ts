/** A stand-in for miles's session server, with its rules for history, resends and overlapping requests. */
import { once } from 'node:events';
import { createServer, type ServerResponse } from 'node:http';
import type { AddressInfo } from 'node:net';
import { text } from 'node:stream/consumers';
import { isDeepStrictEqual } from 'node:util';
import { SUBMIT, toolCall } from '../../support/policy';

export interface Sampling {
  turn: number;
  /** Counts this session's requests. */
  sample: number;
  /** Breaks the caller's connection. The generation goes on, as it does in miles. */
  drop(): void;
  body: Record<string, unknown>;
}
type Sampled =
  | string
  | { command: string; finish_reason: string; tool?: string }
  | { says: string }
  | { status: number; body: unknown };

const essence = ({ role, content, reasoning_content, tool_calls }) => [
  role,
  content || null,
  reasoning_content || null,
  tool_calls?.length ? tool_calls : null,
];

const continues = (messages, { request, response }) => {
  const stored = [...request.messages, response.choices[0].message];
  return isDeepStrictEqual(stored.map(essence), messages.slice(0, stored.length).map(essence));
};

/** A record's command, else its text. */
export function wordsOf({ response }) {
  const { content, tool_calls } = response.choices[0].message;
  return tool_calls ? JSON.parse(tool_calls[0].function.arguments).command : content;
}

class Session {
  records = [];
  requests = 0;
  /** Requests whose earlier replies were not all the session's own. */
  mismatches = 0;
  isDeleted = false;
  /** Every reply, where the session is a tree, as those of v2 are. */
  nodes = [];

  constructor(
    readonly sample: (sampling: Sampling) => Sampled | Promise<Sampled>,
    readonly isTree = false,
  ) {}

  get commands() {
    return this.records.map(wordsOf);
  }

  async chat(body, response: ServerResponse) {
    const turn = body.messages.filter((message) => message.role === 'assistant').length;
    const path = (this.isTree ? this.nodes : this.records).filter((each) => continues(body.messages, each));
    if (path.length !== turn) this.mismatches++;
    if (!this.isTree && this.records.length > path.length + 1)
      return response.writeHead(400).end(JSON.stringify({ error: 'rollback failed' }));
    // Whatever the request does not go on from is discarded at once, or in a tree goes out of view.
    this.records = [...path];
    const sample = this.requests++;
    const sampled = await this.sample({ turn, sample, body, drop: () => response.destroy() });
    if (typeof sampled === 'object' && 'status' in sampled)
      return response.writeHead(sampled.status).end(JSON.stringify(sampled.body));

    const reply = typeof sampled === 'string' ? { command: sampled, finish_reason: 'tool_calls' } : sampled;
    const message = {
      ...('says' in reply
        ? { role: 'assistant', content: reply.says }
        : toolCall(
            reply.tool ?? 'bash',
            `{ "command":  ${JSON.stringify(reply.command)} }`,
            `call_${sample}`,
          )),
      reasoning_content: ` thought ${sample}\n`,
    };
    const completion = {
      choices: [{ message, finish_reason: 'says' in reply ? 'stop' : reply.finish_reason }],
      usage: { prompt_tokens: 100 + 50 * turn, completion_tokens: 10 },
    };
    const record = { request: body, response: completion };
    if (this.isTree) this.nodes.push(record);
    // Of two overlapping requests the first to finish is recorded, and both are answered.
    if (this.isTree || this.records.length === path.length) this.records = [...path, record];
    response.end(JSON.stringify(completion));
  }
}

export async function startSessionServer(version: 'v1' | 'v2' = 'v1') {
  const sessions: Session[] = [];
  const server = createServer(async (request, response) => {
    const session = sessions[Number(request.url.split('/')[2])];
    // A session that the caller opens samples as the latest one does.
    if (request.url === '/sessions')
      response.end(
        JSON.stringify({ session_id: `${sessions.push(new Session(sessions.at(-1).sample)) - 1}` }),
      );
    else if (request.method === 'DELETE') response.end(void (session.isDeleted = true));
    else if (request.method === 'GET')
      response.end(
        JSON.stringify({ records: session.records, metadata: session.isTree ? { tree: {} } : {} }),
      );
    else await session.chat(JSON.parse(await text(request)), response);
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  const address = `127.0.0.1:${(server.address() as AddressInfo).port}`;
  return {
    sessions,
    /** A new session, and the body with which miles would run it. */
    open(script: string[] | ((sampling: Sampling) => Sampled | Promise<Sampled>), fields: object = {}) {
      const session = new Session(
        Array.isArray(script) ? ({ turn }) => script[turn] ?? SUBMIT : script,
        version === 'v2',
      );
      const base_url = `http://${address}/sessions/${sessions.push(session) - 1}/v1`;
      return {
        session,
        body: {
          base_url,
          model: 'openai/m',
          instance_id: 'hello',
          session_server_id: address,
          sampling_params: {},
          ...fields,
        },
      };
    },
    close() {
      server.closeAllConnections();
      server.close();
    },
  };
}
