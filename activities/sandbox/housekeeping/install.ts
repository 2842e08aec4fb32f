import { randomUUID } from 'node:crypto';
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { HOUSEKEEPING_MS } from '../../../core/deadlines';
import { ignoredIn } from '../../task/harborignore';
import type { Sandbox } from '../sandbox';
import { bundledScript, sh } from '../shell';
import { insist, type Caller } from './housekeep';
import { readSmallFolder, writeSmallFolder } from './small-folder';

/** Shell source that undoes what Windows does to a folder's scripts. See mend-scripts.sh. */
export const mendScripts = (dir: string, script: string): string =>
  `(${bundledScript('sandbox/housekeeping/mend-scripts.sh')}${sh`mend ${dir} ${script}`})`;

/** Returns the commands that are left to run. */
async function stage(sandbox: Sandbox, caller: Caller, from: string[], staged: string): Promise<string[]> {
  const [first, ...later] = from;
  // A retry may find the script running, and must start no process beside it.
  const small =
    first !== undefined && later.length === 0 && caller.attempt === 1 ? readSmallFolder(first) : null;
  if (small) return writeSmallFolder(sandbox, caller, small, staged);
  for (const folder of from) await sandbox.upload(folder, staged);
  return [];
}

/**
 * Lays the folders `from` the host over a folder in the sandbox, each over the one before, and makes its script executable.
 * `before` and `after` run with it.
 * The upload goes to a new place and is moved by a command that runs once, so a retry cannot disturb a script that is running.
 */
export async function installFolder(
  sandbox: Sandbox,
  caller: Caller,
  {
    from,
    to,
    script,
    before = 'true',
    after = 'true',
  }: { from: string[]; to: string; script: string; before?: string; after?: string },
): Promise<void> {
  const staged = `${sandbox.paths.state}/${randomUUID()}`;
  const finishStaging = await stage(sandbox, caller, from, staged);
  const isSmall = finishStaging.length > 0;
  const ignored = from.flatMap((folder, index) =>
    ignoredIn(folder).filter(
      (path) =>
        !from
          .slice(index + 1)
          .some((later) => existsSync(join(later, path)) && !ignoredIn(later).includes(path)),
    ),
  );
  const place = sh`if [[ -d ${to} && ! -L ${to} ]]; then cp -RPp --remove-destination -- ${staged}/. ${to} && rm -rf -- ${staged}
    else rm -f -- ${to} && mv -- ${staged} ${to}; fi`;
  const steps = [
    ...finishStaging,
    ...ignored.map((path) => sh`rm -rf -- ${staged}/${path}`),
    before,
    ...(from.length > 0 ? [`${place} && ${sh`chmod -R a+rX ${to}`}`] : []),
    mendScripts(to, script),
    sh`chmod a+x ${to}/${script}`,
    after,
  ];
  await insist(sandbox, caller, `install ${to}`, steps.join(' && '), {
    limitMs: isSmall ? HOUSEKEEPING_MS.brief : HOUSEKEEPING_MS.bulk,
  });
}
