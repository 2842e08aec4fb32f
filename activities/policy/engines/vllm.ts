import { z } from 'zod';
import { fromNpy } from '../tokens/routing';
import { allStopIds, usableLogprob, type Engine } from './engine';
import { modelListSchema } from './model-list';

const choiceSchema = z.object({
  token_ids: z.array(z.int(), 'is missing; vLLM has had return_token_ids since 0.10.2'),
  logprobs: z.object({ token_logprobs: z.array(z.number().nullable()) }).nullish(),
  finish_reason: z.enum(['stop', 'length', 'abort', 'repetition']),
  routed_experts: z.string().nullish(),
  weight_versions: z
    .array(z.object({ version: z.coerce.string(), start: z.int() }))
    .nullish()
    .catch(null),
});
const replySchema = z.object({ choices: z.tuple([choiceSchema]) });

/** The completions route, because the tokens-only one is off by default. */
export const vllm: Engine = {
  path: '/v1/completions',

  async describe(get, model) {
    const cards = modelListSchema.parse(await get('/v1/models'));
    const base = cards.find(({ id }) => id === model)?.parent ?? model;
    return { contextLength: cards.find(({ id }) => id === base)?.max_model_len };
  },

  body: (request) => ({
    // Left out, these would come from the model's generation config and change the distribution unseen.
    temperature: 1,
    top_p: 1,
    top_k: -1,
    min_p: 0,
    repetition_penalty: 1,
    presence_penalty: 0,
    frequency_penalty: 0,
    ...request.sampling,
    model: request.spec.model,
    request_id: request.requestId,
    prompt: request.ids,
    max_tokens: request.maxTokens,
    stop_token_ids: allStopIds(request),
    logprobs: 0,
    return_token_ids: true,
    return_weight_versions: true,
    ...(request.spec.routed_experts && { routed_experts_prompt_start: request.heldRows }),
  }),

  read(body, { spec }) {
    const [{ token_ids: ids, logprobs, finish_reason, routed_experts, weight_versions }] =
      replySchema.parse(body).choices;
    const listed = logprobs?.token_logprobs ?? [];
    if (listed.length !== ids.length)
      throw new Error(`${ids.length} tokens came with ${listed.length} logprobs`);
    return {
      ids,
      logprobs: listed.map(usableLogprob),
      // A reply that was cut for repeating itself is the policy's, and sampling again would hide it.
      finish: finish_reason === 'repetition' ? 'length' : finish_reason,
      versions: weight_versions ?? [],
      routing:
        routed_experts && spec.routed_experts ? fromNpy(routed_experts, spec.routed_experts) : undefined,
    };
  },
};
