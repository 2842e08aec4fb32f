/** What endpoints and models write, in more forms than are worth a trial each. */
import { describe, expect, test } from '@jest/globals';
import { meantToCall } from '../../../activities/agent/stray-call';
import { readCompletion } from '../../../activities/policy/completion';
import { refusesMalformedCall } from '../../../activities/policy/malformed';
import { overflowIn } from '../../../activities/policy/overflow';
import { BASH_TOOL } from '../../../activities/tools/bash';
import { blame } from '../../../core/blame';
import { toolCall } from '../../support/policy';

const said = (content, more = {}) => ({ role: 'assistant', content, ...more });
const error = (message, more = {}) => ({
  status: 500,
  text: JSON.stringify({ error: { message, ...more } }),
  retryAfterMs: 0,
});

describe('an error', () => {
  const TOO_LONG = [
    "This model's maximum context length is 4096 tokens. However, your messages resulted in 5000 tokens.",
    'The decoder prompt (length 5000) is longer than the maximum model length of 4096.',
    'max_tokens must be at least 1, got -53.',
    "The input (5000 tokens) is longer than the model's context length (4096 tokens).",
    'Input length (5000 tokens) exceeds the maximum allowed length (4090 tokens).',
    'request (2358 tokens) exceeds the available context size (2048 tokens), try increasing it',
    'Input validation error: `inputs` tokens + `max_new_tokens` must be <= 2048. Given: 3474 `inputs` tokens',
    'Input validation error: `inputs` must have less than 2048 tokens. Given: 2222',
    'litellm.ContextWindowExceededError: litellm.BadRequestError',
    'context_length_exceeded',
    'Your input exceeds the context window of this model.',
    'prompt is too long: 213462 tokens > 200000 maximum',
    'The input token count (1196265) exceeds the maximum number of tokens allowed (1048575)',
    "This model's maximum prompt length is 131072 but the request contains 537812 tokens",
    'Please reduce the length of the messages or completion.',
    'Your request exceeded model token limit: 262144',
    'input length and `max_tokens` exceed context limit: 178902 + 32000 > 200000',
    'Request exceeds the maximum size',
    'Input is too long for requested model.',
    'Too many input tokens. Max input tokens: 8192, request input token count: 9279',
    'too many total text bytes: 17929476 >> 16000000',
    'Malformed input request: expected maxLength: 50000, actual: 52611',
    'Unable to submit request because the input token count is 131335 but model only supports up to 131072.',
    'Request payload size exceeds the limit: 20971520 bytes.',
  ];
  const OTHER = [
    'Rate limit reached on tokens per min (TPM): Limit 30000. Please reduce the length of the messages.',
    'Too many tokens, please wait before trying again.',
    'Prompt tokens limit exceeded: 82634 > 38936',
    'Malformed input request: #/tools/0/name: expected maxLength: 64, actual: 70',
    'CUDA out of memory. Lower max_model_len, the maximum context length.',
    'Not enough GPU memory for the maximum context length of 32768',
    'Context size has been exceeded.',
    'context deadline exceeded',
    'No deployments available. context_window_fallbacks=None',
    'The header exceeds the maximum allowed length',
    'Failed to parse input at pos 13: maximum context length',
  ];
  /** Whether it is an overflow, from a server that quotes a conversation in which the policy wrote `text`. */
  async function isOverflow(message, text = 'ls') {
    const server = (messages) => error(message, { input: messages });
    const messages = [said(text)];
    return (await overflowIn(server(messages), messages, async (sent) => server(sent))) !== undefined;
  }

  test.each(TOO_LONG)('is an overflow, whatever the policy wrote: %s', async (message) => {
    for (const text of ['ls', message, ...OTHER]) expect(await isOverflow(message, text)).toBe(true);
  });

  test.each(OTHER)('is no overflow, whatever the policy wrote: %s', async (message) => {
    for (const text of ['ls', ...TOO_LONG]) expect(await isOverflow(message, text)).toBe(false);
  });

  test('is no overflow for a phrase in escaped arguments, or in a generation that it hands back', async () => {
    const messages = [toolCall('bash', '{"command": "maximum\\u0020context length"}')];
    const server = ([sent]) => error(JSON.parse(sent.tool_calls[0].function.arguments).command);
    expect(await overflowIn(server(messages), messages, async (sent) => server(sent))).toBeUndefined();
    const handedBack = error('Failed to call a function', { failed_generation: TOO_LONG[0] });
    expect(await overflowIn(handedBack, [], undefined)).toBeUndefined();
  });
});

describe('a malformed call', () => {
  test.each([
    ['bash', '{"command": "ls'],
    ['bash', 'null'],
    ['bash', '{}'],
    ['bash', '{"command": "\\ud800"}'],
    ['no such', '{"command": "ls"}'],
  ])('of %s with %s is the cause if only its mended form is taken', async (name, args) => {
    const takes = async ([{ tool_calls }]) => {
      const { name, arguments: text } = tool_calls[0].function;
      return name === 'bash' && text !== args && JSON.parse(text).command.isWellFormed();
    };
    expect(await refusesMalformedCall([toolCall(name, args)], [BASH_TOOL], takes)).toBe(true);
  });

  test.each([
    ['is down', () => false],
    ['has recovered', () => true],
    ['fails every other request', (n) => n % 2 === 0],
    ['fails two requests in three', (n) => n % 3 === 0],
  ])('is not the cause if the server %s', async (_, takes) => {
    let n = 0;
    expect(await refusesMalformedCall([toolCall('bash', '{')], [BASH_TOOL], async () => takes(n++))).toBe(
      false,
    );
  });
});

describe('a completion', () => {
  function kindOf(choice) {
    const usage = { prompt_tokens: 90, completion_tokens: choice.tokens ?? 5 };
    const completion = { choices: [{ message: said('Hi.'), ...choice }], usage };
    const read = readCompletion(completion, { maxTokens: 10, contextLength: Infinity });
    if ('refused' in read) return read.refused;
    return 'transient' in read ? 'no reply' : read.reply.cut_off ? 'cut off' : 'whole';
  }
  const ending = (kind, ...reasons) => reasons.map((finish_reason) => [{ finish_reason }, kind]);

  test.each([
    ...ending('whole', 'stop', 'tool_calls', 'eos_token', 'stop_sequence', 'end_turn', 'STOP', '', null),
    ...ending('cut off', 'length', 'model_length', 'MAX_TOKENS', 'repetition'),
    ...ending(
      'no reply',
      'error',
      'abort',
      'aborted',
      'insufficient_system_resource',
      'content_filter',
      'new',
    ),
    [
      { finish_reason: 'stop', provider_specific_fields: { native_finish_reason: 'network_error' } },
      'no reply',
    ],
    [{ finish_reason: 'stop', matched_stop: 'NaN happened' }, 'no reply'],
    [{ finish_reason: 'stop', matched_stop: 151645 }, 'whole'],
    [{ message: said(null) }, 'no reply'],
    [{ finish_reason: 'model_context_window_exceeded' }, 'cut off'],
    [
      { message: said(''), finish_reason: 'length', native_finish_reason: 'model_context_window_exceeded' },
      'too_long',
    ],
    [{ finish_reason: 'tool_calls', native_finish_reason: 'max_tokens' }, 'cut off'],
    [{ finish_reason: 'tool_calls', tokens: 10 }, 'cut off'],
    [{ finish_reason: 'stop', tokens: 10 }, 'whole'],
  ])('with %j is %s', (choice, kind) => expect(kindOf(choice)).toBe(kind));
});

describe('a reply without parsed calls', () => {
  const QWEN = '<function=bash>\n<parameter=command>\nls\n</parameter>\n</function>';
  const JSON_CALL = '{"name": "bash", "arguments": {"command": "ls"}}';
  const meant = (message) => meantToCall({ message, finish_reason: 'stop', usage: null }, ['bash']);

  test.each([
    QWEN,
    `Let me look. ${QWEN}\n</tool_call>`,
    `<think>I will look.\n${QWEN}`,
    JSON_CALL,
    `\`\`\`json\n${JSON_CALL}\n\`\`\``,
    '<tool_call>\n{"name": "ba',
    'bash\n<arg_key>command</arg_key>\n<arg_value>ls</arg_value>',
    'bash</tool_call>',
    '<function=bash>{"command": "ls"}</function>',
    '[bash(command="ls")]',
    '[TOOL_CALLS]bash[ARGS]{}',
    '<invoke name="bash">',
    '<｜tool▁calls▁begin｜>',
    '<|tool_call_begin|>functions.bash:0',
    '<|open|>call tool="bash"',
  ])('meant to call: %j', (content) => expect(meant(said(content))).toBe(true));

  test('meant to call if all that it has is a call in its reasoning, or in the old field', () => {
    expect(meant(said('', { reasoning_content: QWEN }))).toBe(true);
    expect(meant(said('', { function_call: { name: 'bash' } }))).toBe(true);
    expect(meant(said('Done.', { reasoning_content: QWEN }))).toBe(false);
  });

  test.each([
    '',
    'I ran bash, and it is done.',
    `<think>${QWEN}</think>Done.`,
    'The parser now takes <tool_call> and </tool_call> tags, and `<function=f><parameter=x>` too.',
    'The file holds {"name": "demo", "parameters": {}}.',
  ])('is an answer: %j', (content) => expect(meant(said(content))).toBe(false));
});

test.each([
  [60_000, 1000, 'scored'],
  [130_000, 20_000, 'scored'],
  [130_000, 1000, 'failed'],
])('a silence of %d ms, after replies of up to %d ms, is %s', (forMs, slowestMs, status) => {
  const unanswered = { forMs, slowestMs, endpointAnswers: true };
  expect(blame({ seen: 'time_up', isCutShort: false, unanswered }).status).toBe(status);
});
