/** What makes two requests the same request, in every release. */
import { isDeepStrictEqual } from 'node:util';
import { z } from 'zod';
import { digestOf } from './digest';
import { groupRequestSchema } from './group';
import type { TrialSpec } from './request';

/** The defaults that the first release counted as part of a request. Stored digests depend on this list, so it never changes. */
const COUNTED_DEFAULTS = new Set(
  `agent agent.name agent.max_parallel_calls agent.max_tool_response_length agent.tool_response_truncate_side
  policy.api policy.sampling policy.request_timeout_sec policy.retry_sec limits verify priority labels
  guards guards.drop_test_changes guards.prune_git_future guards.no_network test_paths test_paths.also test_paths.except
  credit.rule credit.blocks credit.max_blocks credit.utility credit.w_f credit.w_g credit.lambda credit.cap credit.control
  on_failure oversample`.split(/\s+/),
);

function fieldsOf(schema: z.core.$ZodType): z.ZodRawShape | undefined {
  if (schema instanceof z.ZodObject) return schema.shape;
  const { def } = schema._zod;
  return 'innerType' in def ? fieldsOf(def.innerType as z.core.$ZodType) : undefined;
}

/** A request without the fields of later releases that are at their defaults: what an earlier release would have parsed. */
export function withoutLaterDefaults<T>(
  request: T,
  schema: z.core.$ZodType = groupRequestSchema,
  at = '',
): T {
  const fields = fieldsOf(schema);
  if (!fields || typeof request !== 'object' || request === null) return request;
  const kept = Object.entries(request).flatMap(([key, value]: [string, unknown]) => {
    const field = fields[key];
    if (!field) return [[key, value]];
    const isLater = !COUNTED_DEFAULTS.has(at + key);
    if (isLater && isDeepStrictEqual(value, z.safeParse(field, undefined).data)) return [];
    return [[key, withoutLaterDefaults(value, field, `${at}${key}.`)]];
  });
  return Object.fromEntries(kept) as T;
}

/** Tells a repeated submission of a trial or a group from a conflicting one. */
export const requestDigest = (spec: TrialSpec): string => digestOf(withoutLaterDefaults(spec));
