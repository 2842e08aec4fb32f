// Installs and builds whatever is missing or out of date, so that `npm start` and `npm test` work in a fresh clone.
import { spawnSync } from 'node:child_process';
import { readdirSync, readFileSync, statSync } from 'node:fs';
import { join } from 'node:path';

process.chdir(join(import.meta.dirname, '..'));

const modified = (path) => statSync(path, { throwIfNoEntry: false })?.mtimeMs ?? 0;

function run(what, command, ...args) {
  console.error(`${what}…`);
  const { status } = spawnSync(command, args, { stdio: ['ignore', 2, 2] });
  if (status !== 0) process.exit(status ?? 1);
}

// No dependency needs its install script. `prepare` only builds, and npx runs it before every first use in a clone.
if (
  !process.argv.includes('--no-install') &&
  modified('node_modules/.package-lock.json') < modified('package-lock.json')
)
  run(
    'Installing dependencies',
    'npm',
    'ci',
    '--include=dev',
    '--ignore-scripts',
    '--no-audit',
    '--no-fund',
    '--loglevel=error',
  );

const { include } = JSON.parse(readFileSync('tsconfig.json', 'utf8'));
const sources = include.flatMap((dir) =>
  readdirSync(dir, { recursive: true }).map((name) => join(dir, name)),
);
const built = modified('dist/workflow-bundle.js');
if (
  [...sources, ...include, 'scripts/build.mjs', 'tsconfig.json', 'package-lock.json'].some(
    (path) => modified(path) > built,
  )
)
  run('Building', process.execPath, 'scripts/build.mjs');
