import { expect } from '@jest/globals';
import { execFile } from 'node:child_process';
import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { testDocker } from '../support/docker';
import { tempDir } from '../support/tasks';

const HARNESS = join(__dirname, '..', '..', 'bench', 'chaos', 'main.ts');
/** The harness is bounded and cleans up on SIGTERM. These only end one that hangs. */
const RUN_LIMIT_MS = 540_000;
const TEST_LIMIT_MS = 600_000;

async function chaos(...args) {
  const file = join(tempDir(), 'report.json');
  const { code, stderr } = await new Promise((resolve) =>
    execFile(
      process.execPath,
      ['--require', 'tsx/cjs', HARNESS, ...args, '--json', file],
      { timeout: RUN_LIMIT_MS },
      (error, _stdout, stderr) => resolve({ code: error?.code ?? 0, stderr }),
    ),
  );
  if (!existsSync(file)) throw new Error(`The harness made no report: ${stderr}`);
  return { code, report: JSON.parse(readFileSync(file, 'utf8')) };
}

testDocker(
  'sixty faults of every kind lose no trial, repeat no work and leak nothing',
  async () => {
    const { code, report } = await chaos(
      '--seed',
      '1',
      '--faults',
      '60',
      '--gap-ms',
      '600',
      '--patience-sec',
      '180',
    );

    expect(report.findings.filter(({ what }) => what in report.violations)).toEqual([]);
    expect(Object.values(report.faults)).not.toContain(0);
    expect(Object.values(report.trials_by_driver)).not.toContain(0);
    expect(report.scored_after_retries).toBeGreaterThan(0);
    expect(code).toBe(0);
  },
  TEST_LIMIT_MS,
);

testDocker(
  'without the journal, the harness reports turns that were sampled twice',
  async () => {
    const { code, report } = await chaos(
      '--without',
      'journal',
      '--agent',
      'bash',
      '--kinds',
      'worker-kill',
      '--faults',
      '1',
    );

    expect(report.violations.turns_sampled_twice).toBeGreaterThan(0);
    expect(code).toBe(1);
  },
  TEST_LIMIT_MS,
);
