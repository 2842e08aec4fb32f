/** OpenAI's Chat Completions. */
import { z } from 'zod';
import { parseInput } from '../../../core/parse';
import { contentSchema, dataEvent, openAiError, type Dialect, type Told } from './dialect';

const requestSchema = z.object({
  messages: z.array(
    z.object({
      role: z.enum(['system', 'developer', 'user', 'assistant', 'tool']),
      content: contentSchema.nullish(),
      reasoning_content: z.string().nullish(),
      tool_call_id: z.string().nullish(),
      tool_calls: z
        .array(z.object({ id: z.string(), function: z.object({ name: z.string(), arguments: z.unknown() }) }))
        .nullish(),
    }),
  ),
  tools: z
    .array(
      z.object({
        function: z.object({
          name: z.string(),
          description: z.string().nullish(),
          parameters: z.unknown().optional(),
        }),
      }),
    )
    .nullish(),
  stream: z.boolean().nullish(),
  stream_options: z.object({ include_usage: z.boolean().nullish() }).nullish(),
});

const CHUNK = 'chat.completion.chunk';

function write(
  { id, model, text, reasoning, calls, isCutOff, usage }: Told,
  streamed: boolean,
  usageApart: boolean,
): string {
  const head = { id: `chatcmpl-${id}`, created: Math.floor(Date.now() / 1000), model };
  const tool_calls = calls.map(({ id: callId, ...call }, index) => ({
    ...(streamed && { index }),
    id: callId,
    type: 'function',
    function: call,
  }));
  const message = {
    role: 'assistant',
    content: text,
    ...(reasoning !== '' && { reasoning_content: reasoning }),
    ...(calls.length > 0 && { tool_calls }),
  };
  const finish_reason = isCutOff ? 'length' : calls.length > 0 ? 'tool_calls' : 'stop';
  const counts = {
    usage: {
      prompt_tokens: usage.input,
      completion_tokens: usage.output,
      total_tokens: usage.input + usage.output,
    },
  };
  if (!streamed)
    return JSON.stringify({
      ...head,
      object: 'chat.completion',
      choices: [{ index: 0, message, finish_reason }],
      ...counts,
    });
  const chunks = [
    { choices: [{ index: 0, delta: message, finish_reason: null }] },
    { choices: [{ index: 0, delta: {}, finish_reason }], ...(!usageApart && counts) },
    ...(usageApart ? [{ choices: [], ...counts }] : []),
  ];
  return `${chunks.map((chunk) => dataEvent({ ...head, object: CHUNK, ...chunk })).join('')}data: [DONE]\n\n`;
}

export const chat: Dialect = {
  // A comment would not reach a client's own watch on the stream.
  hold: {
    opening: '',
    beat: dataEvent({
      id: 'chatcmpl-{id}',
      object: CHUNK,
      created: 0,
      model: '',
      choices: [{ index: 0, delta: {}, finish_reason: null }],
    }),
  },

  read(body) {
    const { messages, tools, stream, stream_options } = parseInput(requestSchema, body, 'Invalid request');
    const streamed = stream === true;
    return {
      said: messages.map(({ role, content, reasoning_content, tool_call_id, tool_calls }) => ({
        role,
        content,
        reasoning: reasoning_content,
        answers: tool_call_id ?? undefined,
        calls: tool_calls?.map(({ id, function: { name, arguments: given } }) => ({
          id,
          name,
          arguments: typeof given === 'string' ? given : JSON.stringify(given ?? {}),
        })),
      })),
      tools: (tools ?? []).map((tool) => tool.function),
      streamed,
      write: (reply) => write(reply, streamed, stream_options?.include_usage === true),
    };
  },

  refuse(problem) {
    const body = { error: openAiError(problem) };
    return { body, event: dataEvent(body) };
  },
};
