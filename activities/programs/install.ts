/** Fetches a program with the package managers on PATH, which bring the user's own mirrors and logins. */
import { randomBytes } from 'node:crypto';
import { cp, mkdir, realpath, rm } from 'node:fs/promises';
import { dirname, join, parse, resolve } from 'node:path';
import { digestOf } from '../../core/digest';
import { InputError, messageOf } from '../../core/errors';
import { parseInput } from '../../core/parse';
import { programEntrySchema, releaseSchema, type ProgramEntry } from '../../core/program';
import { agentNameSchema, fromHarborName, isProgram } from '../../core/request';
import { findProgram, runProgram } from '../../system/programs';
import { readYaml } from '../../system/yaml';
import { bundledFile, bundledNames, type Shelf } from './shelf';

export interface Wanted {
  name: string;
  entry: ProgramEntry;
}

/** `given` is a bundled name or a YAML file, perhaps followed by `@VERSION`. */
export function readEntry(given: string): Wanted {
  const [, source = '', release] = /^(.*?)(?:@([^@/]*)(?<!\.ya?ml))?$/is.exec(given) ?? [];
  const isFile = /\.ya?ml$/i.test(source);
  if (!isFile && !bundledNames().includes(source))
    throw new InputError(
      `There is no agent ${JSON.stringify(source)} to install. Give one of ${bundledNames().join(', ')}, or a .yaml file of your own.`,
    );
  const file = isFile ? source : bundledFile(source);
  const name = parseInput(agentNameSchema, parse(file).name, `The agent is named after ${file}`);
  if (name === 'program' || !isProgram(fromHarborName(name)))
    throw new InputError(`"${name}" names an agent of trialflow's own. Rename ${file}.`);
  const entry = parseInput(programEntrySchema, readYaml(file, 'agent entry', 'its path').value, file);
  if (release !== undefined && entry.version === undefined)
    throw new InputError(`${file} names no package, so it has no versions.`);
  const version = parseInput(releaseSchema.optional(), release ?? entry.version, `The version of ${name}`);
  return { name, entry: { ...entry, version, folder: entry.folder && resolve(dirname(file), entry.folder) } };
}

function manager(purpose: string, ...names: string[]): string {
  const found = findProgram(...names);
  if (found === undefined) throw new Error(`${purpose} needs ${names.join(' or ')} on PATH`);
  return found;
}

async function fetchInto(
  dir: string,
  { npm, pip, version = '', folder, runtime }: ProgramEntry,
): Promise<void> {
  await mkdir(dir, { recursive: true });
  // Links are followed, since their targets will not be in the sandbox.
  if (folder !== undefined)
    await cp(`${await realpath(folder)}/`, dir, { recursive: true, dereference: true });
  const prefix = join(dir, 'runtime');
  if (runtime.length > 0)
    await runProgram([
      manager(`its runtime, ${runtime.join(' ')},`, 'micromamba', 'mamba', 'conda'),
      ...[
        'create',
        '--yes',
        '--quiet',
        '--override-channels',
        '--channel',
        'conda-forge',
        '--prefix',
        prefix,
      ],
      ...runtime,
      ...(pip === undefined ? [] : ['pip']),
    ]);
  if (pip !== undefined)
    await runProgram([
      ...[
        join(prefix, 'bin', 'python'),
        '-I',
        '-m',
        'pip',
        'install',
        '--quiet',
        '--root-user-action',
        'ignore',
      ],
      `${pip}==${version}`,
    ]);
  if (npm !== undefined)
    await runProgram([
      manager('its package', 'npm'),
      ...['install', '--prefix', dir, '--ignore-scripts', '--no-audit', '--no-fund', '--loglevel=error'],
      `${npm}@${version}`,
    ]);
  // A task may run its agent as any user, and a package cannot make its tools executable once it is read-only.
  await runProgram(['chmod', '-R', 'a+rx', dir]);
}

/** Returns false if the host had it already. Until it is whole, trials get what was there before. */
export async function install(shelf: Shelf, { name, entry }: Wanted): Promise<boolean> {
  const { command, env, files, ...sources } = entry;
  const entry_sha256 = digestOf(sources);
  const earlier = shelf.get(name);
  // A folder may have changed under the same name.
  const isFetched = earlier?.entry_sha256 === entry_sha256 && entry.folder === undefined;
  const hasFiles = (entry.version ?? entry.folder ?? entry.runtime[0]) !== undefined;
  const dir = isFetched
    ? earlier.dir
    : hasFiles
      ? join(shelf.files, `${name}-${randomBytes(4).toString('hex')}`)
      : undefined;
  if (!isFetched && dir !== undefined)
    await fetchInto(dir, entry).catch(async (error: unknown) => {
      await rm(dir, { recursive: true, force: true });
      throw new InputError(`Cannot install ${name}: ${messageOf(error)}`);
    });
  await shelf.put(name, { version: 1, entry_sha256, command, env, files, release: entry.version, dir });
  return !isFetched;
}
