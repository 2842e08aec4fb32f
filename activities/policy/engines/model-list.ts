import { z } from 'zod';

export const lengthSchema = z.int().positive().optional().catch(undefined);
const name = z.string().optional().catch(undefined);

/** What vLLM and SGLang answer on /v1/models. An adapter has a `parent`, and no length of its own. */
export const modelListSchema = z
  .object({
    data: z.array(z.object({ id: z.string(), root: name, parent: name, max_model_len: lengthSchema })),
  })
  .transform(({ data }) => data)
  .catch([]);
