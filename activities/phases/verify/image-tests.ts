/** An image may hold fixtures in the tests' folder. The agent can change them, so the host keeps them until the verifier runs. */
import { randomUUID } from 'node:crypto';
import { HOUSEKEEPING_MS } from '../../../core/deadlines';
import { housekeep, insist, type Caller } from '../../sandbox/housekeeping/housekeep';
import type { Sandbox } from '../../sandbox/sandbox';
import { sh } from '../../sandbox/shell';
import type { Attempt } from '../../state/attempt';

const MAX_BYTES = 256 * 2 ** 20;
const BULK = { limitMs: HOUSEKEEPING_MS.bulk };

/** Stands for the archive of a folder that could not be kept. */
const IN_PLACE = Buffer.alloc(0);
const stampIn = ({ paths }: Sandbox): string => `${paths.state}/image-tests.stamp`;

/** Putting the folder back would undo the work. */
const holdsWork = ({ paths }: Sandbox): boolean => `${paths.workdir}/`.startsWith(`${paths.tests}/`);

export async function keepImageTests(
  sandbox: Sandbox,
  context: Caller & Pick<Attempt, 'markers'>,
): Promise<void> {
  if (holdsWork(sandbox)) return;
  const { tests, state } = sandbox.paths;
  const archive = `${state}/image-tests.tar`;
  const script = sh`shopt -s dotglob nullglob; set -- ${tests}/*; (($# > 0)) && [[ ! -L ${tests} ]] || exit 0
    echo found; set -o pipefail; tar -cf - -C ${tests} . | head -c ${MAX_BYTES + 1} >${archive}`;
  const { output, returncode } = await housekeep(sandbox, context, 'keep tests', script, BULK);
  if (returncode === 0 && output === '') return;
  const bytes = await sandbox.readFile(archive, MAX_BYTES + 1);
  // An earlier attempt has dealt with it, and removed it.
  if (!bytes && (await context.markers.readImageTests())) return;
  const isKept = bytes && bytes.length <= MAX_BYTES && returncode === 0;
  await context.markers.saveImageTests(isKept ? bytes : IN_PLACE);
  const tidy = sh`rm -f -- ${archive} && : >${stampIn(sandbox)}`;
  await insist(sandbox, context, 'remove the archive of the tests', tidy);
}

/** Shell source that makes the tests' folder of the agent's sandbox what it was in the image. */
export async function restoringImageTests(sandbox: Sandbox, { markers }: Attempt): Promise<string> {
  if (holdsWork(sandbox)) return 'true';
  const { tests, state } = sandbox.paths;
  const bytes = await markers.readImageTests();
  if (bytes?.equals(IN_PLACE))
    return sh`{ [[ ! -e ${tests} ]] || find ${tests} ! -type d -cnewer ${stampIn(sandbox)} -exec rm -f -- {} +; }`;
  // A folder that is a mount can only be emptied.
  const empty = sh`{ rm -rf -- ${tests} || [[ -z $(find ${tests} ! -type d 2>&1) ]]; }`;
  if (!bytes) return empty;
  const archive = `${state}/${randomUUID()}`;
  await sandbox.writeFile(archive, bytes);
  return `${empty} && ${sh`mkdir -p -- ${tests} && tar -xpf ${archive} -C ${tests} && rm -- ${archive}`}`;
}
