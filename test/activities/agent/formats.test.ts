/** What models, recorded runs and verifiers write, in more forms than are worth a trial each. */
import { describe, expect, test } from '@jest/globals';
import { join } from 'node:path';
import { textActions } from '../../../activities/agent/actions';
import { readRecording } from '../../../activities/agent/recording';
import { testCounts } from '../../../activities/phases/verify/report';
import { parseReward } from '../../../activities/phases/verify/reward';
import { toolCall } from '../../support/policy';
import { tempDir, writeFiles } from '../../support/tasks';

const block = (command, fence = '```') => `${fence}bash\n${command}\n${fence}`;
const reply = (content, more = {}) => ({ role: 'assistant', content, ...more });
const user = (content, more = {}) => ({ role: 'user', content, ...more });
const DOCSTRING = 'cat >a.py <<E\n"""\n    ```\n    f()\n    ```\n"""\nE';

describe('a text reply', () => {
  test.each([
    ['after a thought with a draft', `<think>${block('draft')}</think>${block('ls')}`, 'ls'],
    ['after a thought that the chat template opened', `${block('draft')}\n</think>\n${block('ls')}`, 'ls'],
    ['that mentions the end of a thought', block("grep '</think>' a"), "grep '</think>' a"],
    ['that holds an indented fence', block(DOCSTRING), DOCSTRING],
    ['that holds a shorter fence', block(block('x'), '````'), block('x')],
    ['in a list item', '1. Look:\n   ```bash\n   ls\n   ```', '   ls'],
    ['that starts in the middle of a line', `Next: ${block('ls')}`, 'ls'],
  ])('gives the command of a block %s', (_where, content, command) => {
    expect(textActions(reply(content))).toEqual([{ command }]);
  });

  test.each([
    ['a thought', `<think>${block('draft')} but`],
    ['a block', '```bash\nrm -r build'],
  ])('runs nothing when it is cut off in %s', (_where, content) => {
    expect(textActions(reply(content))).toEqual([{ mistake: expect.stringContaining('0 command blocks') }]);
  });
});

describe('a recording', () => {
  const turnsOf = async (value) =>
    (await readRecording(join(writeFiles(tempDir(), { 'r.json': JSON.stringify(value) }), 'r.json'))).turns;
  const v1 = [
    user(block('an example')),
    reply(block(DOCSTRING)),
    user('ok'),
    reply(`${block('a')}\n${block('b')}`),
    user('format error'),
    reply([{ type: 'text', text: block('ls ') }]),
  ];
  const actions = (...commands) => ({ extra: { actions: commands.map((command) => ({ command })) } });

  test.each([
    ['a JSON list', ['a', ['b', 'c']], [['a'], ['b', 'c']]],
    ['a v1 trajectory', { messages: v1 }, [[DOCSTRING], [], ['ls']]],
    ['a v1 trajectory that is only its messages', v1, [[DOCSTRING], [], ['ls']]],
    [
      'a v1 trajectory with its own pattern',
      {
        info: { config: { agent: { action_regex: '<run>(.*?)</run>' } } },
        messages: [reply(`${block('no')}<run>\na\nb\n</run>`)],
      },
      [['a\nb']],
    ],
    [
      'a v2 trajectory',
      {
        messages: [
          reply(block('only prose'), actions('a', 'b')),
          user('No tool calls found', { extra: { interrupt_type: 'FormatError' } }),
          { object: 'response', ...actions('c') },
          { type: 'function_call_output', output: '' },
          { role: 'exit', content: '' },
        ],
      },
      [['a', 'b'], [], ['c']],
    ],
    ['plain tool calls', [toolCall('bash', '{"command": "ls"}')], [['ls']]],
  ])('is read turn by turn from %s', async (_what, value, turns) => {
    expect(await turnsOf(value)).toEqual(turns);
  });

  test.each([
    [{ steps: [] }, /neither a mini-swe-agent trajectory nor/],
    [['ls', 3], /1: must be a command/],
    [[user('hi')], /holds no commands/],
  ])('is refused when it is %j', (value, message) => expect(turnsOf(value)).rejects.toThrow(message));
});

describe('a reward file', () => {
  test.each([
    ['reward.txt', '\uFEFF 0.5\r\n', 0.5],
    ['reward.txt', '-1e-2', -0.01],
    ['reward.json', '{"accuracy": 0.25, "style": 1}', 0.25],
    ['reward.json', '{"pass": 1, "7": 0}', 1],
    ['reward.json', ' {\n"a\\"b": 1, "0": 0}', 1],
  ])('%s with %j gives %d', (file, text, reward) => {
    expect(parseReward(file, Buffer.from(text)).reward).toBe(reward);
  });

  test.each([
    ...[' \n', 'inf', '1e999', '0,5', '0x1', '0\n1'].map((text) => ['reward.txt', text]),
    ...['{}', '[1]', '{"reward": null}', '{"reward": ""}', '{"reward": NaN}'].map((text) => [
      'reward.json',
      text,
    ]),
  ])('%s with %j gives no reward', (file, text) => {
    expect(() => parseReward(file, Buffer.from(text))).toThrow(file);
  });
});

test.each([
  ['without test results', { resolved: true }, /tests_status/],
  ['about another instance', { other: { resolved: true } }, /no verdict for mine/],
])('a report %s gives no counts', async (_what, report, why) => {
  const dir = writeFiles(tempDir(), { 'config.json': '{"instance_id": "mine", "FAIL_TO_PASS": ["a"]}' });
  expect(await testCounts(dir, Buffer.from(JSON.stringify(report)))).toEqual({
    missing: expect.stringMatching(why),
  });
});
