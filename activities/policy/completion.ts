/** Reads a chat completion, and tells a reply that the model or a limit ended from one that the server gave up on. */
import { z } from 'zod';
import { clip } from '../../core/errors';
import { messageSchema, type Reply } from '../../core/trajectory';
import type { Exchange } from './endpoint';

const ENDED =
  /^(stop(_sequence)?|eos(_token)?|end_turn|completed?|tool_(calls?|use)|(malformed_)?function_call)$/i;
const CUT_OFF = /^((model_)?length|max_(output_)?tokens|model_context_window_exceeded|repetition)$/i;
/** Anthropic, Bedrock and Z.ai answer so, with HTTP 200, once the context is full. */
const WINDOW_FULL = 'model_context_window_exceeded';
const GAVE_UP = /error|abort|cancel|insufficient|time_?out/i;
/** SGLang's `matched_stop` when the model's output was not a number. */
export const NAN_STOP = 'NaN happened';

const reason = z.string().nullish().catch(null);
const choiceSchema = z.object({
  message: messageSchema,
  finish_reason: z.string().nullish(),
  // OpenRouter and LiteLLM keep the provider's own reason here. LiteLLM turns any that it does not know into "stop".
  native_finish_reason: reason,
  provider_specific_fields: z.object({ native_finish_reason: reason }).nullish().catch(null),
  matched_stop: reason,
});
const completionSchema = z.object({
  choices: z.tuple([choiceSchema], z.unknown()),
  usage: z.object({ prompt_tokens: z.int(), completion_tokens: z.int() }).nullish().catch(null),
});

/** The limits that a generation had. Infinity where there was none, or it is not known. */
export interface Room {
  maxTokens: number;
  contextLength: number;
}

function isFull(usage: Reply['usage'], { maxTokens, contextLength }: Room): boolean {
  if (!usage) return false;
  const { prompt_tokens, completion_tokens } = usage;
  return completion_tokens === maxTokens || prompt_tokens + completion_tokens === contextLength;
}

export function readCompletion(completion: unknown, room: Room): Exchange | null {
  const parsed = completionSchema.safeParse(completion);
  if (!parsed.success) return null;
  const { choices, usage = null } = parsed.data;
  const [{ message, finish_reason = null, matched_stop, ...choice }] = choices;
  const given = finish_reason ?? '';
  const native = choice.native_finish_reason ?? choice.provider_specific_fields?.native_finish_reason ?? '';

  // An abort is the engine's choice. Its fragment is not a turn.
  if (/^abort$/i.test(given)) return { transient: 'an aborted generation', aborted: true };
  // Servers have few words for a reply that ended, and no end of them for a fault. What a filter leaves is not the model's reply either.
  const isKnown = given === '' || ENDED.test(given) || CUT_OFF.test(given);
  const fault = !isKnown ? given : GAVE_UP.test(native) ? native : matched_stop === NAN_STOP && NAN_STOP;
  if (fault) return { transient: `a generation that ended with ${JSON.stringify(clip(fault, 100))}` };

  // Endpoints send empty fields that they refuse to be sent back. Dropping them changes no token.
  const filled = Object.entries(message).filter(
    ([, value]) => value !== null && !(Array.isArray(value) && value.length === 0),
  );
  const isEmpty = filled.every(([key, value]) => key === 'role' || value === '');
  if (isEmpty && given === '') return { transient: 'an empty reply without a finish_reason' };
  if (isEmpty && [given, native].includes(WINDOW_FULL)) return { refused: 'too_long' };
  // vLLM says "tool_calls" whenever its parser found one, even in a reply that a limit ended.
  const isCutOff =
    CUT_OFF.test(given) ||
    CUT_OFF.test(native) ||
    (['', 'tool_calls'].includes(given) && isFull(usage, room));
  return {
    reply: {
      message: { role: message.role, content: '', ...Object.fromEntries(filled) },
      finish_reason,
      usage,
      ...(isCutOff && { cut_off: true }),
    },
  };
}
