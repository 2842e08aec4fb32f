/** llama.cpp's POST /completion, after tools/server/server-context.cpp and the replies of a real server. */
import { Refusal, type Dialect } from './engine';

export const llamacpp: Dialect = {
  api: 'llamacpp',
  path: '/completion',

  pages: ({ contextLength = 131_072 }) => ({
    '/props': { default_generation_settings: { n_ctx: contextLength }, total_slots: 1 },
  }),

  read({ prompt, n_predict = -1 }, { contextLength = 131_072 }) {
    if (prompt.length >= contextLength)
      throw new Refusal(
        `request (${prompt.length} tokens) exceeds the available context size (${contextLength} tokens), try increasing it`,
        {
          code: 400,
          type: 'exceed_context_size_error',
          n_prompt_tokens: prompt.length,
          n_ctx: contextLength,
        },
      );
    return {
      prompt,
      maxTokens: Math.min(n_predict < 0 ? Infinity : n_predict, contextLength - prompt.length),
    };
  },

  write(body, { ids, logprobs, finish, gaps = [] }, { contextLength }) {
    // A token that leaves a UTF-8 character unfinished has no entry.
    const entries = ids
      .map((id, at) => ({ id, logprob: logprobs[at], top_logprobs: [] }))
      .filter((_, at) => !gaps.includes(at));
    return {
      content: 'Only the ids count.',
      tokens: body.return_tokens ? ids : [],
      completion_probabilities: body.n_probs > 0 && entries.length > 0 ? entries : undefined,
      stop_type: finish === 'stop' ? 'eos' : 'limit',
      truncated: body.prompt.length + ids.length >= contextLength,
      tokens_evaluated: body.prompt.length,
      tokens_predicted: ids.length,
    };
  },
};
