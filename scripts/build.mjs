// Compiles to dist/, with the shell scripts that sandboxes run, the report's page and the workflow bundle that workers load.
import { bundleWorkflowCode, DefaultLogger } from '@temporalio/worker';
import { buildSync } from 'esbuild';
import { spawnSync } from 'node:child_process';
import { chmodSync, cpSync, rmSync, writeFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import { join } from 'node:path';

const root = join(import.meta.dirname, '..');
const dist = join(root, 'dist');

rmSync(dist, { recursive: true, force: true });
// Types are checked by `npm run lint`, which keeps a first `npm start` short.
const tsc = createRequire(import.meta.url).resolve('typescript/bin/tsc');
const { status } = spawnSync(process.execPath, [tsc, '--project', root, '--noCheck'], { stdio: 'inherit' });
if (status !== 0) process.exit(status ?? 1);

cpSync(join(root, 'activities'), join(dist, 'activities'), {
  recursive: true,
  filter: (path) => !path.endsWith('.ts'),
});
chmodSync(join(dist, 'cli', 'main.js'), 0o755);

const page = join(root, 'reports', 'page');
buildSync({
  entryPoints: [
    { in: join(page, 'main.ts'), out: 'page' },
    { in: join(page, 'page.css'), out: 'page' },
    { in: join(page, 'dashboard', 'main.ts'), out: 'dashboard' },
  ],
  outdir: join(dist, 'reports'),
  bundle: true,
  minify: true,
  target: 'es2022',
});

// Written last: setup.mjs takes its presence to mean that the build finished.
const { code } = await bundleWorkflowCode({
  workflowsPath: join(dist, 'workflows'),
  logger: new DefaultLogger('ERROR'),
});
writeFileSync(join(dist, 'workflow-bundle.js'), code);
