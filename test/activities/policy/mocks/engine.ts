/** What the mock engines share: a loopback server, a scripted sampler, and expert ids that tell where they came from. */
import { once } from 'node:events';
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { json } from 'node:stream/consumers';

export interface EngineCall {
  headers: Record<string, unknown>;
  body: Record<string, unknown>;
  prompt: number[];
  maxTokens: number;
  /** What came back. It is absent if the call was refused, or is not answered yet. */
  sampled?: number[];
}

export interface Sample {
  /** They are cut to the call's budget. */
  ids: number[];
  aborted?: boolean;
  /** vLLM cut it for repeating itself. */
  repeated?: boolean;
  version?: number;
  /** Rows of routed experts beyond the right number, or null for no routing at all. */
  surplusRows?: number | null;
  /** Positions in `ids` whose logprob the engine leaves out. */
  gaps?: number[];
}

export interface EngineOptions {
  contextLength?: number;
  /** Less than the context, where SGLang's cache is too small for that. */
  cacheTokens?: number;
  /** The LoRAs that are loaded. Without it, the engine has none enabled. */
  adapters?: string[];
  /** It has no page but the one that generates, as behind some proxies. */
  isMute?: boolean;
  /** What SGLang counts as input beyond the prompt, with speculative decoding. */
  reservedTokens?: number;
  experts?: { layers: number; top_k: number };
  /** As servers do that are older than the offset. */
  ignoresOffset?: boolean;
  /** Added to every expert id, for a model with more than 256 experts. */
  firstExpert?: number;
}

export interface Generation extends Sample {
  finish: 'stop' | 'length' | 'abort';
  logprobs: number[];
  /** The rows from `offset` on, flattened. Undefined if the engine has none to give. */
  routing(offset: number): Int32Array | undefined;
}

/** One engine's wire format. `read` throws a Refusal for what the real server refuses. */
export interface Dialect {
  api: string;
  path: string;
  /** What it answers to a GET, by path. */
  pages(options: EngineOptions): Record<string, object>;
  read(body, options: EngineOptions): { prompt: number[]; maxTokens: number; requestId?: string };
  write(body, generation: Generation, options: EngineOptions): object;
}

export class Refusal extends Error {
  constructor(
    message: string,
    readonly fields = {},
    readonly status = 400,
  ) {
    super(message);
  }
}

export const MODEL = 'scripted';

/** The same on vLLM and SGLang. */
export const modelList = ({ contextLength = 131_072, adapters = [] }: EngineOptions) => ({
  object: 'list',
  data: [
    { id: MODEL, object: 'model', root: MODEL, parent: null, max_model_len: contextLength },
    ...adapters.map((id) => ({
      id,
      object: 'model',
      root: `/loras/${id}`,
      parent: MODEL,
      max_model_len: null,
    })),
  ],
});

/** Exact in float32, and different at each position of the whole sequence. */
export const logprobAt = (position: number) => -(position + 1) / 1024;

/** The first three of a layer's experts spell the position and the weight version. */
export function routingRows(from: number, to: number, version: number, options: EngineOptions) {
  const { experts, firstExpert = 0 } = options;
  const rows = new Int32Array((to - from) * experts.layers * experts.top_k);
  for (let position = from, at = 0; position < to; position++) {
    const spelt = [position % 256, position >> 8, version];
    for (let layer = 0; layer < experts.layers; layer++)
      for (let k = 0; k < experts.top_k; k++)
        rows[at++] = firstExpert + (k < 3 ? spelt[k] : (position + layer * k) % 256);
  }
  return rows;
}

export type Script = (call: EngineCall, index: number) => Sample | Promise<Sample>;

/** `index` counts the calls that got as far as sampling. */
export async function startEngine(dialect: Dialect, script: Script, options: EngineOptions = {}) {
  const calls: EngineCall[] = [];
  const refusals: string[] = [];
  const requestIds = new Set<string>();

  async function answer(request) {
    const page = request.method === 'GET' && !options.isMute && dialect.pages(options)[request.url];
    if (page) return page;
    // What routers ask of a worker.
    if (!options.isMute && /^\/(health|(get_)?(server|model)_info)$/.test(request.url))
      return { model_path: MODEL, served_model_name: MODEL };
    if (request.url !== dialect.path) throw new Refusal('Not Found', {}, 404);
    const body = (await json(request)) as EngineCall['body'];
    const { prompt, maxTokens, requestId } = dialect.read(body, options);
    // Stricter than the engines, which forget an id once it ends: a client cannot know when that is.
    if (requestIds.has(requestId)) throw new Refusal(`Duplicate request ID detected: ${requestId}`);
    if (requestId) requestIds.add(requestId);

    const call: EngineCall = { headers: request.headers, body, prompt, maxTokens };
    const sample = await script(call, calls.push(call) - 1);
    const { version = 1, surplusRows = 0 } = sample;
    const ids = (call.sampled = sample.ids.slice(0, maxTokens));
    const end = prompt.length + ids.length - 1 + surplusRows;
    const generation: Generation = {
      ...sample,
      ids,
      version,
      finish: ids.length < sample.ids.length ? 'length' : sample.aborted ? 'abort' : 'stop',
      logprobs: ids.map((_, at) => logprobAt(prompt.length + at)),
      routing: (offset) =>
        options.experts && surplusRows !== null && ids.length > 0
          ? routingRows(options.ignoresOffset ? 0 : offset, end, version, options)
          : undefined,
    };
    return dialect.write(body, generation, options);
  }

  const server = createServer(async (request, response) => {
    const reply = await answer(request).catch((error) => {
      if (request.method === 'POST') refusals.push(error.message);
      response.statusCode = error.status ?? 500;
      return { error: { message: error.message, ...error.fields } };
    });
    response.setHeader('content-type', 'application/json').end(JSON.stringify(reply));
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  const base_url = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
  return {
    calls,
    refusals,
    /** The `policy` of a request, but for its tokenizer. */
    spec: { api: dialect.api, base_url, model: MODEL, routed_experts: options.experts },
    close() {
      server.closeAllConnections();
      server.close();
    },
  };
}
