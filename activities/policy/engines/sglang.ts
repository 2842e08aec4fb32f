import { z } from 'zod';
import { NAN_STOP } from '../completion';
import { fromRawInt32 } from '../tokens/routing';
import { allStopIds, usableLogprob, type Description, type Engine } from './engine';
import { lengthSchema, modelListSchema } from './model-list';

const version = z.union([z.string(), z.number()]).transform(String);

const replySchema = z.object({
  meta_info: z.object({
    finish_reason: z.object({ type: z.enum(['stop', 'length', 'abort']), matched: z.unknown().optional() }),
    completion_tokens: z.int().nullish(),
    // After an abort `output_ids` can be longer than this list, so the ids are taken from here, each with its logprob.
    output_token_logprobs: z.array(z.tuple([z.number().nullable(), z.int()], z.unknown())).nullish(),
    weight_version: version.nullish(),
    weight_versions: z.array(z.object({ version, start: z.int() })).nullish(),
    routed_experts: z.string().nullish(),
  }),
});

const infoSchema = z
  .object({
    // Below the model's own, where the cache is too small for that.
    max_req_len: lengthSchema,
    context_length: lengthSchema,
    model_path: z.string().nullish(),
    served_model_name: z.string().nullish(),
    enable_lora: z.boolean().nullish(),
    lora_paths: z.unknown().optional(),
  })
  .catch({});

/**
 * Any name but the base model's is sent as an adapter's, since the engine refuses one that it lacks. Only on an engine
 * without LoRA can it be a mere label.
 */
function adapterFor(model: string, bases: string[], hasLora: boolean | undefined): Description {
  if (bases.includes(model)) return {};
  // As its OpenAI routes spell an adapter.
  const base = bases.find((name) => model.startsWith(`${name}:`));
  if (base !== undefined) return { adapter: model.slice(base.length + 1) };
  if (hasLora === undefined) return { adapter: model, isLabelIf: /LoRA is not enabled/i };
  return hasLora ? { adapter: model } : {};
}

export const sglang: Engine = {
  path: '/generate',
  ignoresModel: true,

  async describe(get, model) {
    const [listed, told] = await Promise.all([
      get('/v1/models'),
      get('/server_info').then((body) => (body === null ? get('/get_server_info') : body)),
    ]);
    const [cards, info] = [modelListSchema.parse(listed), infoSchema.parse(told)];
    const baseCards = cards.filter(({ parent }) => parent === undefined);
    const lengths = [info.max_req_len, info.context_length, ...baseCards.map((card) => card.max_model_len)];
    const contextLength = Math.min(...lengths.map((length) => length ?? Infinity));
    const names = [
      info.model_path,
      info.served_model_name,
      ...baseCards.flatMap(({ id, root }) => [id, root]),
    ];
    const bases = names.filter((name) => typeof name === 'string');
    // It is not an engine that answered, but a proxy for /generate alone.
    if (bases.length === 0 && listed !== undefined) return { contextLength };
    const hasLora =
      cards.length > baseCards.length ||
      (info.enable_lora === undefined ? undefined : (info.enable_lora ?? Boolean(info.lora_paths)));
    return { contextLength, ...adapterFor(model, bases, hasLora) };
  },

  body(request) {
    const { seed, min_tokens, top_k, lora_path = request.adapter, ...sampling } = request.sampling;
    return {
      rid: request.requestId,
      input_ids: request.ids,
      lora_path,
      sampling_params: {
        sampling_seed: seed,
        min_new_tokens: min_tokens,
        // Elsewhere 0 switches it off. SGLang refuses that.
        top_k: top_k === 0 ? -1 : top_k,
        ...sampling,
        max_new_tokens: request.maxTokens,
        stop_token_ids: allStopIds(request),
      },
      return_logprob: true,
      logprob_start_len: -1,
      ...(request.spec.routed_experts && {
        return_routed_experts: true,
        routed_experts_start_len: request.heldRows,
      }),
    };
  },

  read(body) {
    const {
      finish_reason,
      completion_tokens,
      output_token_logprobs,
      weight_version,
      weight_versions,
      routed_experts,
    } = replySchema.parse(body).meta_info;
    const sampled = output_token_logprobs ?? [];
    if (finish_reason.matched === NAN_STOP) throw new Error("the model's output was not a number");
    if (
      finish_reason.type !== 'abort' &&
      sampled.length === 0 &&
      (completion_tokens || !output_token_logprobs)
    )
      throw new Error('it came without logprobs');
    return {
      ids: sampled.map(([, id]) => id),
      logprobs: sampled.map(([logprob]) => usableLogprob(logprob)),
      finish: finish_reason.type,
      versions: weight_versions?.length
        ? weight_versions
        : typeof weight_version === 'string'
          ? [{ start: 0, version: weight_version }]
          : [],
      routing: routed_experts ? fromRawInt32(routed_experts) : undefined,
    };
  },
};
