/** OpenAI's Responses. */
import { z } from 'zod';
import { InputError } from '../../../core/errors';
import { jsonOrNull, parseInput } from '../../../core/parse';
import {
  contentSchema,
  namedEvent,
  openAiError,
  type Dialect,
  type Said,
  type Signature,
  type Told,
} from './dialect';

const text = z.string().nullish();
const itemSchema = z.object({
  type: z.string().default('message'),
  role: z.enum(['system', 'developer', 'user', 'assistant']).default('user'),
  content: contentSchema.nullish(),
  summary: contentSchema.nullish(),
  output: contentSchema.nullish(),
  call_id: text,
  name: text,
  namespace: text,
  arguments: text,
  input: text,
});
const plainTool = z.object({
  type: z.string(),
  name: text,
  description: text,
  parameters: z.unknown().optional(),
});
const requestSchema = z.object({
  instructions: text,
  input: z.union([z.string(), z.array(itemSchema)]),
  tools: z.array(plainTool.extend({ tools: z.array(plainTool).optional() })).nullish(),
  stream: z.boolean().nullish(),
  previous_response_id: text,
});
type Offered = z.output<typeof plainTool> & { namespace?: string | null | undefined };

/** A custom tool takes free text. Chat templates know only functions, so it becomes one with that text as its argument. */
const FREE_TEXT = { type: 'object', properties: { input: { type: 'string' } }, required: ['input'] };
const freeTextSchema = z.object({ input: z.string() });

const flatName = ({ namespace, name }: Pick<Offered, 'namespace' | 'name'>): string =>
  [namespace, name].filter(Boolean).join('__');

function saidIn(item: z.output<typeof itemSchema>): Said {
  const { type, role, content } = item;
  const id = item.call_id ?? '';
  if (type === 'message') return { role, content };
  if (type === 'reasoning') {
    const parts = [content ?? item.summary ?? []].flat();
    return {
      role: 'assistant',
      reasoning: parts.map((part) => (typeof part === 'string' ? part : part.text)).join(''),
    };
  }
  if (type === 'function_call_output' || type === 'custom_tool_call_output')
    return { role: 'tool', content: item.output, answers: id };
  if (type !== 'function_call' && type !== 'custom_tool_call')
    throw new InputError(`Invalid request: input of the type ${JSON.stringify(type)} is not supported`);
  const given = item.arguments ?? JSON.stringify({ input: item.input ?? '' });
  return { role: 'assistant', calls: [{ id, name: flatName(item), arguments: given }] };
}

interface Item {
  whole: object;
  /** What differs as a stream adds it. */
  empty: object;
  events: [string, object][];
}

function itemsOf({ id, text: prose, reasoning, calls }: Told, offered: Offered[]): Item[] {
  const status = 'completed';
  const thought: Item = {
    whole: {
      type: 'reasoning',
      id: `rs_${id}`,
      summary: [],
      content: [{ type: 'reasoning_text', text: reasoning }],
    },
    empty: { content: [] },
    events: [],
  };
  const part = { type: 'output_text', text: prose, annotations: [] };
  const at = { item_id: `msg_${id}`, content_index: 0 };
  const message: Item = {
    whole: { type: 'message', id: at.item_id, role: 'assistant', status, content: [part] },
    empty: { content: [], status: 'in_progress' },
    events: [
      ['content_part.added', { ...at, part: { ...part, text: '' } }],
      ['output_text.delta', { ...at, delta: prose, logprobs: [] }],
      ['output_text.done', { ...at, text: prose, logprobs: [] }],
      ['content_part.done', { ...at, part }],
    ],
  };
  const uses = calls.map(({ id: call_id, name, arguments: given }): Item => {
    const tool = offered.find((each) => flatName(each) === name);
    const item_id = `fc_${call_id}`;
    const head = { id: item_id, call_id, name: tool?.name ?? name, namespace: tool?.namespace, status };
    if (tool?.type === 'custom') {
      const input = freeTextSchema.safeParse(jsonOrNull(given)).data?.input ?? given;
      return { whole: { type: 'custom_tool_call', ...head, input }, empty: { input: '' }, events: [] };
    }
    return {
      whole: { type: 'function_call', ...head, arguments: given },
      empty: { arguments: '', status: 'in_progress' },
      events: [
        ['function_call_arguments.delta', { item_id, delta: given }],
        ['function_call_arguments.done', { item_id, name: head.name, arguments: given }],
      ],
    };
  });
  return [
    ...(reasoning === '' ? [] : [thought]),
    ...(prose === '' && calls.length > 0 ? [] : [message]),
    ...uses,
  ];
}

const WAITING = {
  id: 'resp_{id}',
  object: 'response',
  created_at: 0,
  model: '',
  status: 'in_progress',
  output: [],
};

function write(reply: Told, offered: Offered[], streamed: boolean): string {
  const items = itemsOf(reply, offered);
  const { input, output } = reply.usage;
  const response = {
    ...WAITING,
    id: `resp_${reply.id}`,
    created_at: Math.floor(Date.now() / 1000),
    model: reply.model,
    status: reply.isCutOff ? 'incomplete' : 'completed',
    incomplete_details: reply.isCutOff ? { reason: 'max_output_tokens' } : null,
    output: items.map(({ whole }) => whole),
    usage: {
      input_tokens: input,
      input_tokens_details: { cached_tokens: 0 },
      output_tokens: output,
      output_tokens_details: { reasoning_tokens: 0 },
      total_tokens: input + output,
    },
  };
  if (!streamed) return JSON.stringify(response);
  const events = items.flatMap(({ whole, empty, events: own }, output_index) => {
    const all: Item['events'] = [
      ['output_item.added', { item: { ...whole, ...empty } }],
      ...own,
      ['output_item.done', { item: whole }],
    ];
    return all.map(([type, data]) => ({ type, data: { output_index, ...data } }));
  });
  return [...events, { type: response.status, data: { response } }]
    .map(({ type, data }, index) => namedEvent(`response.${type}`, { sequence_number: index + 1, ...data }))
    .join('');
}

export const responses: Dialect = {
  // Codex takes no comment for a sign of life.
  hold: {
    opening: namedEvent('response.created', { sequence_number: 0, response: WAITING }),
    beat: namedEvent('response.in_progress', { sequence_number: 0, response: WAITING }),
  },

  read(body) {
    const { instructions, input, tools, stream, previous_response_id } = parseInput(
      requestSchema,
      body,
      'Invalid request',
    );
    // The other types would run on OpenAI's servers.
    const offered = (tools ?? [])
      .flatMap(
        (tool): Offered[] => tool.tools?.map((inner) => ({ ...inner, namespace: tool.name })) ?? [tool],
      )
      .filter(({ type }) => type === 'function' || type === 'custom');
    const said: Said[] = typeof input === 'string' ? [{ role: 'user', content: input }] : input.map(saidIn);
    return {
      said: previous_response_id ? said : [{ role: 'system', content: instructions }, ...said],
      previous: previous_response_id?.replace(/^resp_/, ''),
      tools: offered.map((tool): Signature => ({
        name: flatName(tool),
        description: tool.description,
        parameters: tool.type === 'custom' ? FREE_TEXT : tool.parameters,
      })),
      streamed: stream === true,
      write: (reply) => write(reply, offered, stream === true),
    };
  },

  refuse(problem, id) {
    const error = openAiError(problem);
    return {
      body: { error },
      event: namedEvent('response.failed', {
        response: { ...WAITING, id: `resp_${id}`, status: 'failed', error },
      }),
    };
  },
};
