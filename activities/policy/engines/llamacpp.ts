import { z } from 'zod';
import { usableLogprob, type Engine } from './engine';
import { lengthSchema } from './model-list';

/** That of one slot. /v1/models has only the length that the model was trained on. */
const propsSchema = z.object({ default_generation_settings: z.object({ n_ctx: lengthSchema }) });

const replySchema = z.object({
  tokens: z.array(z.int()),
  completion_probabilities: z.array(z.object({ id: z.int(), logprob: z.number().nullable() })).default([]),
  stop_type: z.enum(['eos', 'limit', 'word']),
});

/**
 * A token that leaves a character unfinished gets no entry, so the entries are matched to the tokens by id. A byte can
 * occur twice in a character, as in 人, so a logprob counts only if matching from either end puts it on the same token.
 */
function aligned(ids: number[], listed: { id: number; logprob: number | null }[]): (number | null)[] {
  let next = 0;
  const fromStart = ids.map((id) => (listed[next]?.id === id ? listed[next++] : undefined));
  let last = listed.length - 1;
  const fromEnd = ids.toReversed().map((id) => (listed[last]?.id === id ? listed[last--] : undefined));
  return fromEnd
    .reverse()
    .map((entry, at) => (entry === fromStart[at] ? usableLogprob(entry?.logprob) : null));
}

/** It stops at the model's own end tokens, and reports neither routing nor weight versions. */
export const llamacpp: Engine = {
  path: '/completion',

  async describe(get) {
    const { data } = propsSchema.safeParse(await get('/props'));
    return { contextLength: data?.default_generation_settings.n_ctx };
  },

  body({ sampling: { repetition_penalty = 1, ...sampling }, ids, maxTokens }) {
    return {
      // Its defaults would change the distribution unseen.
      temperature: 1,
      top_k: 0,
      top_p: 1,
      min_p: 0,
      repeat_penalty: repetition_penalty,
      cache_prompt: true,
      ...sampling,
      prompt: ids,
      n_predict: maxTokens,
      return_tokens: true,
      n_probs: 1,
      post_sampling_probs: false,
    };
  },

  read(body) {
    const { tokens: ids, completion_probabilities: listed, stop_type } = replySchema.parse(body);
    const logprobs = aligned(ids, listed);
    return { ids, logprobs, finish: stop_type === 'limit' ? 'length' : 'stop', versions: [] };
  },
};
