/** vLLM's POST /v1/completions, after entrypoints/openai/completion/protocol.py. */
import { MODEL, modelList, Refusal, type Dialect, type EngineOptions } from './engine';

const refuse = (message: string) => new Refusal(message, { type: 'BadRequestError', param: null, code: 400 });

/** As numpy.save writes it, in the narrowest type that holds the model's experts. */
function npy(rows: Int32Array, { experts: { layers, top_k }, firstExpert }: EngineOptions) {
  const [descr, data] = firstExpert ? ['<u2', Uint16Array.from(rows)] : ['|u1', Uint8Array.from(rows)];
  const shape = [rows.length / layers / top_k, layers, top_k].join(', ');
  const header = `{'descr': '${descr}', 'fortran_order': False, 'shape': (${shape}), }`.padEnd(117) + '\n';
  const start = Buffer.from(`\x93NUMPY\x01\x00${String.fromCharCode(header.length)}\x00${header}`, 'latin1');
  return Buffer.concat([start, Buffer.from(data.buffer)]);
}

export const vllm: Dialect = {
  api: 'vllm',
  path: '/v1/completions',

  pages: (options) => ({ '/v1/models': modelList(options) }),

  read({ model, prompt, max_tokens = 16, logprobs, request_id }, { contextLength = 131_072, adapters = [] }) {
    if (model && ![MODEL, ...adapters].includes(model))
      throw new Refusal(`The model \`${model}\` does not exist.`, {}, 404);
    if (logprobs < 0) throw refuse('`logprobs` must be a positive value.');
    if (max_tokens !== null && max_tokens < 1)
      throw refuse(`max_tokens must be at least 1, got ${max_tokens}.`);
    if (prompt.length + (max_tokens ?? 1) > contextLength)
      throw refuse(
        `This model's maximum context length is ${contextLength} tokens. However, you requested ` +
          `${max_tokens ?? 0} output tokens and your prompt contains ${prompt.length} input tokens.`,
      );
    return { prompt, maxTokens: max_tokens ?? contextLength - prompt.length, requestId: request_id };
  },

  write(body, { ids, logprobs, finish, repeated, version, routing, gaps = [] }, options) {
    const rows = routing(body.routed_experts_prompt_start ?? 0);
    const token_logprobs = logprobs.map((logprob, at) => (gaps.includes(at) ? null : logprob));
    const choice = {
      index: 0,
      text: 'Only the ids count.',
      logprobs: typeof body.logprobs === 'number' ? { token_logprobs } : null,
      finish_reason: repeated ? 'repetition' : finish,
      stop_reason: null,
      weight_versions: body.return_weight_versions
        ? [{ version: String(version), start: 0, end: ids.length }]
        : null,
      token_ids: body.return_token_ids ? ids : null,
      prompt_token_ids: body.return_token_ids ? body.prompt : null,
      routed_experts: rows ? npy(rows, options).toString('base64') : null,
    };
    const usage = { prompt_tokens: body.prompt.length, completion_tokens: ids.length };
    return {
      id: `cmpl-${body.request_id}`,
      object: 'text_completion',
      model: body.model,
      choices: [choice],
      usage,
    };
  },
};
