/** Some chat endpoints refuse a history that holds a malformed call, although they sampled it themselves. */
import { z } from 'zod';
import type { Message } from '../../core/trajectory';
import type { HttpReply } from './http';
import { asObject, parseObject } from './tokens/tool-arguments';

const toolsSchema = z.array(
  z.object({
    function: z.object({
      name: z.string(),
      parameters: z.object({ required: z.array(z.string()) }).catch({ required: [] }),
    }),
  }),
);
type Signature = z.output<typeof toolsSchema>[number]['function'];

/** How JSON.stringify writes a NUL, or half a surrogate pair. Tokenizers and databases fail on them. */
const UNENCODABLE = /(?<!\\)(?:\\\\)*\\u(?:0000|d[89a-f])/;

/** Whether each control has the call mended. A server that fails at random, or on every other request, hardly follows this order. */
const CONTROLS = [true, false, false, true, false, true, true, false];

/** The call itself if it is well formed. Its text is kept, so that the request does not get shorter. */
function mendedCall(call: unknown, signatures: Signature[]): unknown {
  const { name, arguments: given } = asObject(asObject(call)?.function) ?? {};
  const values = typeof given === 'string' ? parseObject(given) : asObject(given);
  const named = signatures.find((signature) => signature.name === name);
  const isComplete = values && named?.parameters.required.every((key) => key in values);
  if (isComplete && !UNENCODABLE.test(JSON.stringify(values))) return call;
  const tool = named ?? signatures[0];
  const text = JSON.stringify(given ?? '').replace(/[\\"]/g, '');
  const [first = 'text', ...others] = tool?.parameters.required ?? [];
  const mended = { ...Object.fromEntries(others.map((key) => [key, ''])), [first]: text };
  return { ...asObject(call), function: { name: tool?.name ?? 'tool', arguments: JSON.stringify(mended) } };
}

/** Undefined if the last reply has no malformed call. The endpoint has taken the earlier ones. */
function withMendedCalls(messages: Message[], tools: object[] | undefined): Message[] | undefined {
  const at = messages.findLastIndex(({ role }) => role === 'assistant');
  const reply = messages[at];
  if (!Array.isArray(reply?.tool_calls)) return undefined;
  const calls: unknown[] = reply.tool_calls;
  const signatures = (toolsSchema.safeParse(tools).data ?? []).map((tool) => tool.function);
  const tool_calls = calls.map((call) => mendedCall(call, signatures));
  return tool_calls.every((call, index) => call === calls[index])
    ? undefined
    : messages.with(at, { ...reply, tool_calls });
}

/** Whatever an error's status and words, it shows if the endpoint `takes` the request whenever the call is mended, and never else. */
export async function refusesMalformedCall(
  messages: Message[],
  tools: object[] | undefined,
  takes: (messages: Message[]) => Promise<boolean>,
): Promise<boolean> {
  const mended = withMendedCalls(messages, tools);
  if (!mended) return false;
  for (const isMended of CONTROLS) if ((await takes(isMended ? mended : messages)) !== isMended) return false;
  return true;
}

/** What the JSON parsers of Python, Rust and C++ say, but for what they say of no JSON at all. */
const NOT_JSON =
  /expecting (value(?!: line 1 column 1 )|property name|'[,:]' delimiter)|unterminated string|extra data: line|invalid (\\+escape|control character|json)|(not|be) (a )?valid json|EOF while parsing|parse tool.?call arguments/i;

/**
 * Whether an error says outright that the malformed call did not parse, which saves the controls. A proxy that cannot parse
 * its own server's answer fails in the same words, so a 5xx must also name the call. Words that the policy wrote do not count.
 */
export function namesMalformedCall(
  { status, text }: HttpReply,
  messages: Message[],
  tools: object[] | undefined,
): boolean {
  const isAboutRequest = status === 400 || status === 422 || /tool.?call|\barguments\b/i.test(text);
  const isOwnWords =
    NOT_JSON.test(text) &&
    !NOT_JSON.test(JSON.stringify(messages.filter(({ role }) => role === 'assistant')));
  return isAboutRequest && isOwnWords && withMendedCalls(messages, tools) !== undefined;
}
