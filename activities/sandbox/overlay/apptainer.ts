import { dirname, join } from 'node:path';
import { InputError } from '../../../core/errors';
import { findProgram, runProgram } from '../../../system/programs';
import { quoteAll, sh } from '../shell';
import { CAPABILITIES, HOSTNAME, isRootless, type Confinement, type Launcher } from './launcher';

export const findApptainer = (): string | undefined => findProgram('apptainer', 'singularity');

/** Apptainer splits its lists of mounts at these, and cannot escape them in an overlay's path. */
function mountable(path: string): string {
  if (/[,:]/.test(path))
    throw new InputError(`Apptainer cannot mount ${path}. Choose a folder whose path has no "," or ":".`);
  return path;
}

export const apptainer: Launcher = {
  name: 'apptainer',

  async find() {
    const program = findApptainer();
    if (program === undefined)
      throw new InputError(
        'There is no apptainer or singularity on PATH. Load its module, or install "apptainer" from conda-forge.',
      );
    return (await runProgram([program, '--version'])).trim().replace(' version', '');
  },

  argv(confinement) {
    const { root, layer, overlay } = confinement;
    const layers = [...(layer === undefined ? [] : [`${mountable(layer)}:ro`]), mountable(overlay)];
    const layered = [...exec(confinement), ...layers.flatMap((dir) => ['--overlay', dir]), root];
    return isRootless() ? withOwnOverlay(confinement, layered) : layered;
  },
};

const exec = ({ binds, sharesNetwork }: Confinement): string[] =>
  [
    [findApptainer() ?? 'apptainer', '--quiet', 'exec', '--contain', '--cleanenv', '--no-eval'],
    ['--pid', '--no-init', '--ipc', '--hostname', HOSTNAME, '--pwd', '/'],
    // A site's configuration usually mounts home and scratch folders.
    ['--no-mount', 'home,cwd,tmp,sys,hostfs,bind-paths'],
    sharesNetwork ? [] : ['--net', '--network', 'none'],
    isRootless() ? ['--userns'] : [],
    ['--no-privs', '--add-caps', CAPABILITIES.join(',')],
    binds.flatMap(([source, target]) => ['--bind', `${mountable(source)}:${target}:ro`]),
  ].flat();

/**
 * Without root, Apptainer mounts the kernel's overlay without `userxattr`, and removing a folder of the image then fails.
 * So it is handed one that is mounted already. Where the kernel refuses that, `layered` lets it turn to fuse-overlayfs.
 */
function withOwnOverlay(confinement: Confinement, layered: string[]): string[] {
  const { root, layer, overlay, binds } = confinement;
  const lower = [...(layer === undefined ? [] : [join(layer, 'upper')]), mountable(root)].join(':');
  const options = `userxattr,lowerdir=${lower},upperdir=${overlay}/upper,workdir=${overlay}/work`;
  const merged = join(overlay, 'merged');
  const points = ['/dev', '/proc', ...binds.map(([, target]) => target)].filter(
    (path) => dirname(path) === '/',
  );
  const script = `${sh`mkdir ${merged} && mount -n -t overlay -o ${options} overlay ${merged}`} 2>/dev/null ||
      exec ${quoteAll(layered)} "$@"
    mkdir ${quoteAll(points.map((path) => merged + path))} 2>/dev/null
    exec ${quoteAll([...exec(confinement), '--writable', merged])} "$@"`;
  return ['unshare', '--map-root-user', '--mount', 'bash', '-p', '-c', script, 'bash'];
}
