import { randomUUID } from 'node:crypto';
import { posix } from 'node:path';
import { HOUSEKEEPING_MS } from '../../../core/deadlines';
import { TrialError } from '../../../core/errors';
import type { Store } from '../../../store/store';
import { housekeep, insist, type Caller } from '../../sandbox/housekeeping/housekeep';
import type { Sandbox } from '../../sandbox/sandbox';
import { sh } from '../../sandbox/shell';
import type { Attempt } from '../../state/attempt';
import { rootOf, type Manifest } from './collect';

/** Without tar the artifacts would be missing, and the policy blamed. So it is looked for before the policy has run. */
export async function assertHasTar(sandbox: Sandbox, context: Caller): Promise<void> {
  if ((await housekeep(sandbox, context, 'find tar', 'command -v tar')).returncode !== 0)
    throw new TrialError('task', 'Artifacts and separate verifiers need tar in the image. Install it there.');
}

/** Puts each artifact at its own path in a verifier's sandbox. A folder replaces what the image has there. */
export async function restoreArtifacts(
  store: Store,
  context: Attempt,
  sandbox: Sandbox,
  { artifacts }: Manifest,
  verifierUser: string | undefined,
): Promise<void> {
  // Modes may be what is graded. They are widened only for a verifier that could not otherwise read root's files.
  const isRoot = ['root', '0', sandbox.admin].includes(verifierUser);
  for (const { source, file, type } of artifacts) {
    if (file === undefined) continue;
    const bytes = await store.get(context.trialId, file);
    if (!bytes) throw new TrialError('verifier', `${file} is missing from the store.`);
    const staged = `${sandbox.paths.state}/${randomUUID()}`;
    await sandbox.writeFile(`${staged}.tar`, bytes);
    const [from, to] = [`${staged}/${rootOf(source)}`, posix.resolve(sandbox.paths.workdir, source)];
    const parent = posix.dirname(to);
    const unpack = sh`shopt -s dotglob nullglob; mkdir ${staged} && tar -xpf ${staged}.tar -C ${staged} && rm ${staged}.tar`;
    const widen = isRoot ? 'true' : sh`chmod -R a+rX ${staged}`;
    const mode = isRoot ? sh`"$(stat -c %a ${from})"` : '777';
    // The folder itself stays, since it may be a volume.
    const place =
      type === 'file'
        ? sh`{ [[ -d ${parent} ]] || mkdir -p -m 777 -- ${parent}; } && rm -rf -- ${to} && mv -- ${from} ${to}`
        : sh`{ [[ -d ${to} ]] || rm -f -- ${to}; } && mkdir -p -- ${to}` +
          ` && chmod ${mode} ` +
          sh`${to} && rm -rf -- ${to}/* && for entry in ${from}/*; do mv -- "$entry" ${to}/ || exit; done`;
    await insist(sandbox, context, `restore ${file}`, `${unpack} && ${widen} && ${place}`, {
      limitMs: HOUSEKEEPING_MS.bulk,
    });
  }
}
