/** SGLang's POST /generate, after srt/managers/{io_struct,tokenizer_manager}.py and srt/sampling/sampling_params.py. */
import { MODEL, modelList, Refusal, type Dialect } from './engine';

// They become keyword arguments, so any other is a TypeError.
export const SAMPLING_KEYS =
  `max_new_tokens min_new_tokens stop stop_token_ids temperature top_p top_k min_p n
  frequency_penalty presence_penalty repetition_penalty ignore_eos skip_special_tokens no_stop_trim
  spaces_between_special_tokens regex json_schema logit_bias sampling_seed`.split(/\s+/);

export const sglang: Dialect = {
  api: 'sglang',
  path: '/generate',

  pages(options) {
    const { contextLength = 131_072, cacheTokens = Infinity, adapters } = options;
    const info = {
      model_path: MODEL,
      served_model_name: MODEL,
      context_length: null,
      enable_lora: adapters ? true : null,
      lora_paths: null,
      max_req_len: Math.min(contextLength, cacheTokens),
    };
    return { '/v1/models': modelList(options), '/server_info': info, '/get_server_info': info };
  },

  read({ input_ids, sampling_params = {}, rid, lora_path, routed_experts_start_len = 0 }, options) {
    const { cacheTokens = Infinity, reservedTokens = 0, adapters } = options;
    const contextLength = Math.min(options.contextLength ?? 131_072, cacheTokens);
    if (lora_path && !adapters)
      throw new Refusal(`LoRA adapter '${lora_path}' was requested, but LoRA is not enabled.`);
    if (lora_path && !adapters.includes(lora_path))
      throw new Refusal(`Got LoRA adapter that has never been loaded: ${lora_path}`);
    const { max_new_tokens = 128, min_new_tokens = 0, top_k = -1 } = sampling_params;
    const unknown = Object.keys(sampling_params).find((key) => !SAMPLING_KEYS.includes(key));
    if (unknown)
      throw new Refusal(`SamplingParams.__init__() got an unexpected keyword argument '${unknown}'`, {}, 500);
    if (min_new_tokens > max_new_tokens) throw new Refusal('min_new_tokens must be in [0, max_new_tokens].');
    if (top_k < -1 || top_k === 0)
      throw new Refusal(`top_k must be -1 (disable) or at least 1, got ${top_k}.`);

    const input = input_ids.length + reservedTokens;
    if (input >= contextLength)
      throw new Refusal(
        `The input (${input} tokens) is longer than the model's context length (${contextLength} tokens).`,
      );
    // As the stricter revisions do. Later ones let the total equal the context.
    if (max_new_tokens !== null && input + max_new_tokens >= contextLength)
      throw new Refusal(
        `Requested token count exceeds the model's maximum context length of ${contextLength} tokens. ` +
          `You requested a total of ${input + max_new_tokens} tokens: ${input} tokens from the input messages ` +
          `and ${max_new_tokens} tokens for the completion.`,
      );
    if (routed_experts_start_len < 0 || routed_experts_start_len > input)
      throw new Refusal(`routed_experts_start_len must be between 0 and ${input}`);
    return { prompt: input_ids, maxTokens: max_new_tokens ?? contextLength - input - 1, requestId: rid };
  },

  write(body, { ids, logprobs, finish, version, routing, gaps = [] }) {
    const finish_reason = {
      stop: { type: 'stop', matched: ids.at(-1) },
      length: { type: 'length', length: ids.length },
      abort: { type: 'abort', message: 'Aborted', status_code: null, err_type: null },
    }[finish];
    // A request that is aborted while it waits has none of the other fields.
    if (ids.length === 0) return { text: '', meta_info: { id: body.rid, finish_reason } };

    const rows = body.return_routed_experts ? routing(body.routed_experts_start_len ?? 0) : undefined;
    const entries = ids.map((id, at) => [logprobs[at], id, null]).filter((_, at) => !gaps.includes(at));
    return {
      text: 'Only the ids count.',
      output_ids: ids,
      meta_info: {
        id: body.rid,
        finish_reason,
        prompt_tokens: body.input_ids.length,
        completion_tokens: ids.length,
        cached_tokens: 0,
        weight_version: String(version),
        output_token_logprobs: body.return_logprob ? entries : undefined,
        routed_experts: rows && Buffer.from(rows.buffer).toString('base64'),
      },
    };
  },
};
