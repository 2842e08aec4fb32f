/** A model may repeat one phrase until its limit. No test here is timed, but quadratic work would outlast the suite's timeout. */
import { expect, test } from '@jest/globals';
import fc from 'fast-check';
import { setImmediate } from 'node:timers/promises';
import { callsIn, textActions } from '../../../activities/agent/actions';
import { meantToCall } from '../../../activities/agent/stray-call';
import { namesMalformedCall } from '../../../activities/policy/malformed';
import { overflowIn } from '../../../activities/policy/overflow';
import { withThinkTags } from '../../../activities/policy/tokens/reasoning';
import { parseReply } from '../../../activities/policy/tokens/tool-calls';
import { TOOL_FORMATS } from '../../../core/request';
import { toolCall } from '../../support/policy';
import { WRITERS } from './tokens/writers';

const SIZE = 2 ** 20;
const FILLERS = [...' \n_a"\'\\{[<;', '\\"', "\\'", '<think>', '</think>'];
const TOOLS = [{ function: { name: 'bash', parameters: { properties: { paths: { type: 'array' } } } } }];

/** `sample` with a megabyte of one phrase at some point, and with or without its end. A phrase is parts of it, or fillers. */
function degenerate(sample: string): fc.Arbitrary<string> {
  const parts = sample.match(/<[^<>]*>|\w+|[^]/g);
  const at = fc.nat(parts.length);
  const stretch = fc
    .tuple(at, fc.integer({ min: 1, max: 8 }))
    .map(([from, n]) => parts.slice(from, from + n).join(''));
  const phrase = fc.array(fc.oneof(stretch, fc.constantFrom(...FILLERS)), { minLength: 1, maxLength: 2 });
  return fc.tuple(at, phrase, fc.boolean()).map(([cut, pieces, ends]) => {
    const unit = pieces.join('') || ' ';
    return (
      parts.slice(0, cut).join('') +
      unit.repeat(SIZE / unit.length) +
      parts.slice(ends ? cut : Infinity).join('')
    );
  });
}

async function forDegenerate(sample: string, examples: string[], check: (text: string) => unknown) {
  const property = fc.asyncProperty(degenerate(sample), async (text) => {
    await check(text);
    // Jest can end a test only between tasks.
    await setImmediate();
  });
  const numRuns = Number(process.env.TRIALFLOW_TEST_RUNS ?? 25) + examples.length;
  await fc.assert(property, {
    numRuns,
    seed: 1,
    endOnFailure: true,
    examples: examples.map((text) => [text]),
  });
}

const long = (phrase: string) => phrase.repeat(SIZE / phrase.length);

test.each(TOOL_FORMATS)('the %s parser gets through any degenerate reply', async (format) => {
  const thought = {
    harmony: '<|channel|>analysis<|message|>hm<|end|>',
    kimi_k3: '<|open|>think<|sep|>hm<|close|>think<|sep|>',
  }[format];
  const call = WRITERS[format]({ command: 'ls', paths: ['a'] });
  const examples = [
    long(call),
    long(call.slice(0, -3)),
    call.replace('["a"]', long("\\'")),
    long(' '),
    long('<think>'),
  ];
  await forDegenerate((thought ?? '<think>hm</think>') + call, examples, (text) => {
    const reply = parseReply(withThinkTags(text, format), format, TOOLS, 0);
    const read = JSON.stringify(callsIn(reply).map(({ args }) => args));
    expect(read.length + reply.content.length).toBeLessThan(8 * text.length);
  });
});

test('the search for a fenced block or a stray call gets through any degenerate reply', async () => {
  const sample = `<think>hm</think>\n  \`\`\`bash\r\nls\n\`\`\`\n[bash(command="ls")] \`a\` ${Object.values(WRITERS).map((write) => write({ a: 1 }))}`;
  await forDegenerate(
    sample,
    ['x```bash\n', '`', '<think>', '<function=bash>', 'functions.a', ' '].map(long),
    (content) => {
      const message = { role: 'assistant', content };
      expect(textActions(message)).toHaveLength(1);
      expect(meantToCall({ message, finish_reason: 'stop', usage: null }, ['bash'])).toEqual(
        expect.any(Boolean),
      );
    },
  );
});

test('the reading of an error gets through any degenerate reply that it quotes', async () => {
  const sample =
    'insufficient GPU memory, input exceeds the maximum context length \\u0041 \\\\ invalid \\escape';
  const examples = [`insufficient${long('_')}`, `context length${long(' ')}`, long('exceed '), long('\\')];
  await forDegenerate(sample, examples, async (text) => {
    const messages = [toolCall('bash', text)];
    const quoting = (sent) => ({ status: 500, text: JSON.stringify({ error: sent }), retryAfterMs: 0 });
    expect(await overflowIn(quoting(messages), messages, async (sent) => quoting(sent))).toBeUndefined();
    expect(namesMalformedCall(quoting(messages), messages, [])).toBe(false);
  });
});
