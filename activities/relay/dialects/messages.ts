/** Anthropic's Messages. */
import { z } from 'zod';
import { jsonOrNull, parseInput } from '../../../core/parse';
import { contentSchema, namedEvent, type Dialect, type Said, type Told } from './dialect';

const blockSchema = z.looseObject({
  type: z.string(),
  text: z.string().optional(),
  thinking: z.string().optional(),
  id: z.string().default(''),
  name: z.string().default(''),
  input: z.unknown().optional(),
  tool_use_id: z.string().optional(),
  content: contentSchema.optional().catch(undefined),
});
const messageSchema = z.object({
  role: z.enum(['system', 'user', 'assistant']),
  content: z.union([z.string(), z.array(blockSchema)]),
});
const requestSchema = z.object({
  system: contentSchema.nullish(),
  messages: z.array(messageSchema),
  tools: z
    .array(
      z.object({ name: z.string(), description: z.string().nullish(), input_schema: z.unknown().optional() }),
    )
    .nullish(),
  stream: z.boolean().nullish(),
});
const inputSchema = z.record(z.string(), z.unknown());

function saidIn({ role, content }: z.output<typeof messageSchema>): Said[] {
  if (typeof content === 'string') return [{ role, content }];
  const pieces = content.map((block): Said => {
    const { type, id, name, input = {} } = block;
    if (type === 'tool_result') return { role: 'tool', content: block.content, answers: block.tool_use_id };
    if (type === 'tool_use') return { role, calls: [{ id, name, arguments: JSON.stringify(input) }] };
    return type.endsWith('thinking') ? { role, reasoning: block.thinking } : { role, content: [block] };
  });
  // Answers must come straight after their calls.
  const answers = pieces.filter((piece) => piece.role === 'tool');
  return pieces.length === 0 ? [{ role }] : [...answers, ...pieces.filter((piece) => piece.role !== 'tool')];
}

/** Each with how a stream starts it, and the deltas that complete it. */
function blocksOf({ text, reasoning, calls }: Told): { whole: object; start: object; deltas: object[] }[] {
  const signature = 'unsigned';
  const thought = {
    whole: { type: 'thinking', thinking: reasoning, signature },
    start: { type: 'thinking', thinking: '', signature: '' },
    deltas: [
      { type: 'thinking_delta', thinking: reasoning },
      { type: 'signature_delta', signature },
    ],
  };
  const prose = {
    whole: { type: 'text', text },
    start: { type: 'text', text: '' },
    deltas: [{ type: 'text_delta', text }],
  };
  const uses = calls.map(({ id, name, arguments: given }) => {
    // The API has no way to hold anything but an object. The program will say what this one lacks.
    const input = inputSchema.safeParse(jsonOrNull(given)).data ?? { malformed_arguments: given };
    return {
      whole: { type: 'tool_use', id, name, input },
      start: { type: 'tool_use', id, name, input: {} },
      deltas: [{ type: 'input_json_delta', partial_json: JSON.stringify(input) }],
    };
  });
  return [...(reasoning === '' ? [] : [thought]), ...(text === '' ? [] : [prose]), ...uses];
}

function write(reply: Told, streamed: boolean): string {
  const blocks = blocksOf(reply);
  const stop_reason = reply.isCutOff ? 'max_tokens' : reply.calls.length > 0 ? 'tool_use' : 'end_turn';
  const usage = { input_tokens: reply.usage.input, output_tokens: reply.usage.output };
  const head = {
    id: `msg_${reply.id}`,
    type: 'message',
    role: 'assistant',
    model: reply.model,
    stop_sequence: null,
    usage,
  };
  if (!streamed) return JSON.stringify({ ...head, content: blocks.map(({ whole }) => whole), stop_reason });
  return [
    namedEvent('message_start', { message: { ...head, content: [], stop_reason: null } }),
    ...blocks.flatMap(({ start, deltas }, index) => [
      namedEvent('content_block_start', { index, content_block: start }),
      ...deltas.map((delta) => namedEvent('content_block_delta', { index, delta })),
      namedEvent('content_block_stop', { index }),
    ]),
    namedEvent('message_delta', { delta: { stop_reason, stop_sequence: null }, usage }),
    namedEvent('message_stop'),
  ].join('');
}

export const messages: Dialect = {
  hold: { opening: '', beat: namedEvent('ping') },

  read(body) {
    const request = parseInput(requestSchema, body, 'Invalid request');
    const streamed = request.stream === true;
    return {
      said: [{ role: 'system', content: request.system }, ...request.messages.flatMap(saidIn)],
      // Those without a schema would run on Anthropic's servers.
      tools: (request.tools ?? []).flatMap(({ input_schema: parameters, ...tool }) =>
        parameters === undefined ? [] : { ...tool, parameters },
      ),
      streamed,
      write: (reply) => write(reply, streamed),
    };
  },

  refuse(problem) {
    const message =
      'message' in problem
        ? problem.message
        : `prompt is too long: ${problem.overflow[0]} tokens > ${problem.overflow[1]} maximum`;
    const error = { type: 'invalid_request_error', message };
    return { body: { type: 'error', error }, event: namedEvent('error', { error }) };
  },
};
