/** The released version, built from this repository's history with its own dependencies, and kept in the cache. */
import { execFile, spawnSync } from 'node:child_process';
import { existsSync, mkdirSync, rmSync, writeFileSync } from 'node:fs';
import { homedir } from 'node:os';
import { dirname, join } from 'node:path';
import { promisify } from 'node:util';
import { withLock } from '../../system/lock';
import { ROOT } from '../support/processes';

const COMMIT = 'f1486f585c39301db263b2665d9ea852da15cb22';
const CACHE = join(process.env.XDG_CACHE_HOME || join(homedir(), '.cache'), 'trialflow');

export const RELEASE = join(CACHE, `release-${COMMIT.slice(0, 7)}`);
/** For a hook that may have to install and build. */
export const BUILD_MS = 900_000;

const run = promisify(execFile);

export const noHistory =
  spawnSync('git', ['cat-file', '-e', `${COMMIT}^{tree}`], { cwd: ROOT }).status === 0
    ? undefined
    : `the git history lacks the commit ${COMMIT.slice(0, 7)}`;

/** Has `fill` make the folder, unless an earlier call has got to its end. */
function cached(dir: string, fill: () => Promise<unknown>) {
  mkdirSync(dirname(dir), { recursive: true });
  return withLock(dir, async () => {
    const done = join(dir, '.done');
    if (existsSync(done)) return;
    rmSync(dir, { recursive: true, force: true });
    mkdirSync(dir);
    await fill();
    writeFileSync(done, '');
  });
}

export const buildRelease = () =>
  cached(RELEASE, async () => {
    await run('git', ['archive', '--output', join(RELEASE, 'source.tar'), COMMIT], { cwd: ROOT });
    await run('tar', ['-xf', 'source.tar'], { cwd: RELEASE });
    await run(process.execPath, ['scripts/setup.mjs'], { cwd: RELEASE });
  });

/** Installs the release's Python client. Returns the interpreter that has it. */
export async function releasedPython() {
  const venv = join(RELEASE, 'venv');
  await cached(venv, async () => {
    await run('python3', ['-m', 'venv', venv]);
    await run(join(venv, 'bin', 'pip'), ['install', '--quiet', join(RELEASE, 'python')]);
  });
  return join(venv, 'bin', 'python');
}
