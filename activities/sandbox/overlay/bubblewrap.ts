import { join } from 'node:path';
import { InputError } from '../../../core/errors';
import { findProgram, runProgram } from '../../../system/programs';
import { CAPABILITIES, HOSTNAME, isRootless, type Launcher } from './launcher';

const REMEDY = 'Install the package "bubblewrap", 0.11 or later, from your distribution or conda-forge.';

export const bubblewrap: Launcher = {
  name: 'bubblewrap',

  async find() {
    if (!findProgram('bwrap')) throw new InputError(`There is no bwrap on PATH. ${REMEDY}`);
    const version = (await runProgram(['bwrap', '--version'])).trim();
    if (!(await runProgram(['bwrap', '--help'])).includes('--overlay-src'))
      throw new InputError(`${version} has no overlays. ${REMEDY}`);
    return version;
  },

  argv: ({ root, layer, overlay, binds, sharesNetwork }) =>
    [
      ['bwrap', '--die-with-parent', '--as-pid-1', '--unshare-pid', '--unshare-ipc', '--unshare-uts'],
      ['--hostname', HOSTNAME, '--clearenv', '--chdir', '/'],
      sharesNetwork ? [] : ['--unshare-net'],
      isRootless() ? ['--unshare-user', '--uid', '0', '--gid', '0'] : [],
      ['--cap-drop', 'ALL', ...CAPABILITIES.flatMap((name) => ['--cap-add', name])],
      ['--overlay-src', root],
      layer === undefined ? [] : ['--overlay-src', join(layer, 'upper')],
      ['--overlay', join(overlay, 'upper'), join(overlay, 'work'), '/'],
      ['--proc', '/proc', '--dev', '/dev', '--perms', '1777', '--tmpfs', '/dev/shm'],
      binds.flatMap(([source, target]) => ['--ro-bind', source, target]),
      ['--'],
    ].flat(),
};
