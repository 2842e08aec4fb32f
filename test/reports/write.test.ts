import { expect, test } from '@jest/globals';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { gunzipSync } from 'node:zlib';
import { detailId, OVERVIEW_ID } from '../../reports/data';
import { writeReport } from '../../reports/write';
import { select } from '../../reports/selection';
import { tempDir, writeFiles } from '../support/tasks';
import { fillStore, MARKUP } from './store';

const store = fillStore(tempDir(), 4, 30);
const chosen = (args = [], filter = {}) => select(store, args, { label: {}, all: false, ...filter });

test('several runs are kept apart, and compared with the first', async () => {
  const samples = ['task-0-0', 'task-0-1'];
  const run = { version: 1, name: 'other', settings_sha256: '', sandbox: 'docker', task_dirs: {}, samples };
  await store.put('other', 'run.json', JSON.stringify(run));
  const { overview } = await report(1e8, ['made-up', 'other']).finally(() => store.remove('other'));
  expect(overview.runs).toMatchObject([
    { name: 'made-up' },
    { name: 'other', comparison: { tasks: 1, difference: 0 } },
  ]);
  expect(overview.trials.filter(({ run }) => run === 'other').map(({ id }) => id)).toEqual(samples);
});

async function report(maxBytes: number, args = []) {
  const file = join(tempDir(), 'new folder', 'report.html');
  const written = await writeReport(store, await chosen(args), file, maxBytes);
  const html = readFileSync(file, 'utf8');
  const unpack = (id) => {
    const [, base64] = new RegExp(`id="${encodeURIComponent(id)}">([^<]*)`).exec(html);
    return JSON.parse(gunzipSync(Buffer.from(base64, 'base64')).toString());
  };
  return { ...written, html, overview: unpack(OVERVIEW_ID), detail: (id) => unpack(detailId(id)) };
}

test('trials are chosen by run, id or label', async () => {
  const ids = async (...given) => (await chosen(...given)).results.map(({ id }) => id);
  expect(await chosen()).toMatchObject({ name: 'made-up', unfinished: 1, results: { length: 32 } });
  expect(await ids(['task-2-1', 'task-0-0', 'task-2-1'])).toEqual(['task-2-1', 'task-0-0']);
  expect(await ids([], { label: { half: '1' } })).toHaveLength(16);
  expect(await ids([], { all: true })).toHaveLength(32);
  await expect(ids(['absent'])).rejects.toThrow(/no run, finished group or finished trial "absent"/);
  await expect(ids([], { label: { half: '2' } })).rejects.toThrow(/no finished trial for half=2/);
});

test("the page holds each trial's turns and diff, and none of their text as markup", async () => {
  const { html, overview, detail, shortened } = await report(1e8);
  expect(html).not.toContain('onerror');
  expect(shortened).toBe(0);
  expect(overview).toMatchObject({
    setup: ['bash agent on my-model', 'docker sandbox'],
    trials: { length: 32 },
  });
  const { turns, diff, notes } = detail('task-0-0');
  expect(turns.map(({ changed, actions }) => [changed, actions[0].problem])).toEqual([
    [[], ''],
    [['src/café a.py'], ''],
    [[], 'exit 1'],
  ]);
  expect(turns[0].actions[0].output.split('\n')[0]).toBe(MARKUP);
  expect(diff).toMatchObject([
    { path: 'src/café a.py', added: 2, removed: 1 },
    { path: 'logo.png', hunks: 'new file mode 100644\nbinary file' },
  ]);
  expect(notes).toEqual([]);
});

test('a page that would be too large shortens text, and says so in the trial', async () => {
  const whole = await report(1e8);
  const tight = await report(0.8 * whole.bytes);
  expect(tight.bytes).toBeLessThan(0.85 * whole.bytes);
  expect(tight.shortened).toBeGreaterThan(0);
  expect(tight.overview).toEqual(whole.overview);
  expect(tight.detail('task-3-2').notes).toEqual([expect.stringContaining('trialflow show task-3-2 --full')]);
});

test('a damaged trajectory costs only its own turns', async () => {
  writeFiles(store.location, { 'task-1-0/trajectory.json': '{"version": 1, "entr' });
  expect((await report(1e8, ['task-1-0'])).detail('task-1-0')).toMatchObject({
    turns: [],
    diff: { length: 2 },
    notes: [expect.stringMatching(/task-1-0.trajectory.json is not valid JSON/)],
  });
});
