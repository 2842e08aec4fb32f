import { expect, test } from '@jest/globals';
import { spawnSync } from 'node:child_process';
import { cpSync, readdirSync, readFileSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { runCli } from '../../support/processes';
import { tempDir, writeFiles } from '../../support/tasks';
import { SCENARIOS } from './scenarios';
import { readable } from './scrub';

const ROOT = join(__dirname, '..', '..', '..');
const HISTORIES = join(ROOT, 'test', 'histories');
const SCORED = join(HISTORIES, 'scored.json');

test('the recorded history of every path replays', async () => {
  const { code, stdout } = await runCli(['replay-histories', HISTORIES]);
  const files = readdirSync(HISTORIES).sort();
  expect(files).toEqual(expect.arrayContaining(Object.keys(SCENARIOS).map((name) => `${name}.json`)));
  expect(stdout.trim().split('\n')).toEqual(files.map((file) => `ok      ${join(HISTORIES, file)}`));
  expect(code).toBe(0);
});

test('a version whose workflow takes its steps in another order fails the replay', () => {
  const changed = tempDir();
  cpSync(join(ROOT, 'dist'), join(changed, 'dist'), { recursive: true });
  for (const name of ['node_modules', 'package.json']) symlinkSync(join(ROOT, name), join(changed, name));
  const bundle = join(changed, 'dist', 'workflow-bundle.js');
  const code = readFileSync(bundle, 'utf8');
  const swapped = code.replace(
    /(await run\.destroySandboxes\(\);)(.*?)(await run\.releaseSlot\(\);)/s,
    '$3$2$1',
  );
  expect(swapped !== code).toBe(true);
  writeFileSync(bundle, swapped);

  const main = join(changed, 'dist', 'cli', 'main.js');
  expect(spawnSync(process.execPath, [main, 'replay-histories', SCORED], { encoding: 'utf8' })).toMatchObject(
    {
      status: 1,
      stdout: expect.stringMatching(/^FAILED .*nondeterminism.*releaseSlot/is),
    },
  );
});

test('a file that is no history fails, and the others are still replayed', async () => {
  const dir = writeFiles(tempDir(), {
    'a.json': '{"events": [',
    'b.json': '{"status": "scored"}',
    'renamed export.json': readFileSync(join(HISTORIES, 'credit.json')),
  });
  const { code, stdout } = await runCli(['replay-histories', dir]);
  expect(stdout.trim().split('\n')).toEqual([
    expect.stringMatching(/^FAILED .*a\.json: .*JSON/),
    expect.stringMatching(/^FAILED .*b\.json: .*temporal workflow show/),
    expect.stringMatching(/^ok .*renamed export\.json$/),
  ]);
  expect(code).toBe(1);
});

test('a path with no history is refused, with the command that exports one', async () => {
  expect(await runCli(['replay-histories', tempDir()])).toMatchObject({
    code: 2,
    stderr: expect.stringContaining('temporal workflow show'),
  });
});

test('the recorded histories hold no path, host name or stack trace', () => {
  for (const file of readdirSync(HISTORIES)) {
    const text = readable(readFileSync(join(HISTORIES, file), 'utf8'));
    const traces = text.match(/\/(tmp|home|root|Users|var)\/[\w.-]*|node_modules|"identity":"\d+@/g);
    expect({ file, traces }).toEqual({ file, traces: null });
  }
});
