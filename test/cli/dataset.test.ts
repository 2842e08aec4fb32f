import { describe, expect, test } from '@jest/globals';
import fc from 'fast-check';
import { join } from 'node:path';
import { gzipSync } from 'node:zlib';
import { agentFor, readDataset, taskDirFor } from '../../cli/batch/dataset';
import { passAtK, scoreboard, type Scored } from '../../core/scoreboard';
import { tempDir, writeFiles } from '../support/tasks';

const read = (content) =>
  readDataset(join(writeFiles(join(tempDir(), 'mes données'), { 'd.jsonl': content }), 'd.jsonl'));
const withoutPlaces = async (content) => (await read(content)).map((row) => ({ ...row, where: undefined }));

const LINES = [
  { prompt: 'Fix it.\u2028', metadata: { instance_id: 'café', agent_name: 'mini-swe-agent', patch: 'gold' } },
  {
    prompt: [{ role: 'user', content: 'Go.' }],
    agent_name: 'tool_agent',
    extra_info: { task: 'b', tool_selection: ['bash'] },
  },
  {
    agent_name: 'my_loop',
    metadata: null,
    extra_info: JSON.stringify({ instance_id: 7, tool_selection: null }),
  },
  { instance_id: 'NaN', task: { difficulty: 'hard' }, score: 0.5 },
].map((row) => JSON.stringify(row));
const CLEAN = `${LINES.join('\n')}\n`;
const ROWS = [
  { task: 'café', agent: 'mini-swe-agent' },
  { task: 'b', agent: 'tool', tool_selection: ['bash'] },
  { task: '7' },
  { task: 'NaN' },
];

describe('a dataset', () => {
  test.each([
    ['as miles and verl write it', CLEAN],
    ['with a byte order mark and CRLF', `\uFEFF${LINES.join('\r\n')}`],
    ['with CR', LINES.join('\r')],
    ['in UTF-16', Buffer.from(`\uFEFF${LINES.join('\r\n')}`, 'utf16le')],
    ['with blank lines, and joined from files with marks', `\n${LINES.join(' \n\t\n\uFEFF')}\n\n`],
    ["with Python's NaN", CLEAN.replace('0.5', 'NaN')],
    ['with rows longer than one read', CLEAN.replace('gold', 'é'.repeat(200_000))],
  ])('%s gives its tasks, agents and tools, and nothing else', async (_how, content) => {
    expect(await withoutPlaces(content)).toEqual(ROWS);
  });

  test('counts a CRLF that falls between two reads as one line break', async () => {
    const rows = await read(`${LINES[3].padEnd(65_535)}\r\n${LINES[3]}`);
    expect(rows[1].where).toMatch(/d.jsonl:2$/);
  });

  test.each([
    [`${CLEAN}\n{"task": "cut`, /d.jsonl:6 is not valid JSON/],
    [`${LINES[0]}\r\n{"prompt": "p"}`, /d.jsonl:2: the row names no task/],
    [`${LINES[0]}\n"a"`, /d.jsonl:2: must be an object/],
    ['{"task": "a", "extra_info": {"tool_selection": "bash"}}', /d.jsonl:1: extra_info: tool_selection/],
    [`[${LINES.join(',')}]`, /d.jsonl: it is a JSON list/],
    ['PAR1', /it is Parquet. Convert it/],
    [gzipSync(CLEAN), /it is compressed/],
    ['\n\n', /d.jsonl has no rows/],
    [Buffer.alloc(65 * 2 ** 20, 'x'), /d.jsonl:1: the line is longer than 64 MiB/],
  ])('is refused with file, line and cause (%#)', async (content, message) => {
    await expect(read(content)).rejects.toThrow(message);
  });

  test('cannot name an unknown agent, an absent task, or one outside the tasks directory', () => {
    const where = 'd.jsonl:3';
    expect(() => agentFor({ where, task: 'a', agent: 'terminus-2' }, ['bash'])).toThrow(
      /:3: there is no agent "terminus-2".*--agent/,
    );
    expect(() => taskDirFor({ where, task: 'a' }, tempDir())).toThrow(
      /:3: .*a.task.toml does not exist.*--tasks-dir/,
    );
    expect(() => taskDirFor({ where, task: '../a' }, tempDir())).toThrow(/:3: .*must name a folder inside/);
  });
});

describe('the summary', () => {
  test('has pass@k as the share of the k-subsets that hold a pass', () => {
    const samples = fc.array(fc.constantFrom(0, 0.5, 1), { minLength: 1, maxLength: 8 });
    fc.assert(
      fc.property(samples, fc.nat(), (rewards, pick) => {
        const k = 1 + (pick % rewards.length);
        const subsets = Array.from({ length: 2 ** rewards.length }, (_, mask) =>
          rewards.filter((_reward, index) => (mask >> index) & 1),
        ).filter((subset) => subset.length === k);
        expect(passAtK(rewards, k)).toBeCloseTo(
          subsets.filter((subset) => subset.includes(1)).length / subsets.length,
          12,
        );
      }),
    );
  });

  test('counts no failed or aborted trial as a 0', () => {
    const trial = (group, reward, more = {}): Scored => ({
      ...{
        task: 't',
        group,
        reward,
        status: 'scored',
        stop_reason: 'submitted',
        verifier_timed_out: false,
        error: null,
        timings: {},
      },
      ...more,
    });
    const board = scoreboard([
      trial('a', null, { status: 'aborted' }),
      trial('a', 1),
      trial('a', null, { status: 'failed', error: { kind: 'policy_server', message: '' } }),
      trial('b', 0, { verifier_timed_out: true }),
      trial('b', 1),
      trial('b', 0),
    ]);
    expect(board).toMatchObject({
      trials: 6,
      scored: 4,
      mean_reward: 0.5,
      groups: 2,
      groups_with_variance: 1,
    });
    expect(board.pass_at_k).toEqual([
      { k: 1, value: expect.closeTo(2 / 3), groups: 2 },
      { k: 2, value: expect.closeTo(2 / 3), groups: 1 },
      { k: 3, value: 1, groups: 1 },
    ]);
    expect(board.outcomes.map(Object.values)).toEqual([
      ['scored', 'submitted', 3, 2 / 3],
      ['scored', 'verifier_timeout', 1, 0],
      ['failed', 'policy_server', 1, null],
      ['aborted', 'cancelled', 1, null],
    ]);
  });
});
