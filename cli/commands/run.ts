import { existsSync } from 'node:fs';
import { basename, dirname, join, parse, resolve } from 'node:path';
import { readRecording } from '../../activities/agent/recording';
import type { Recording } from '../../activities/policy/replay';
import { Shelf } from '../../activities/programs/shelf';
import { assertRunnable } from '../../activities/sandbox/runnable';
import { findTaskDirs, isTaskDir } from '../../activities/task/find';
import { loadTask, type Task } from '../../activities/task/task';
import { checkSelection, readRegistry } from '../../activities/tools/registry';
import { underConfig } from '../../core/agent-config';
import { digestOf } from '../../core/digest';
import { InputError } from '../../core/errors';
import { withoutLaterDefaults } from '../../core/identity';
import type { Inputs } from '../../core/inputs';
import { parseTrialRequest } from '../../core/request-checks';
import { hasPolicy, type TrialSpec } from '../../core/request';
import { withOwnSeed } from '../../core/sample';
import { remembered } from '../../system/remembered';
import { runBatch } from '../batch/batch';
import { agentFor, isDataset, readDataset, taskDirFor, type Row } from '../batch/dataset';
import { newRun, slug, type Job, type RunIdentity } from '../batch/plan';
import { parseFlags } from '../options/flag-values';
import {
  checkPolicyFlags,
  refuseHostFlags,
  requestFrom,
  runSchema,
  withConfigModel,
  type RunFlags,
} from '../options/run-flags';
import { readSettings, type Settings } from '../options/settings';
import { taskDirsFrom, venueOf, warnOfGaps } from '../options/tasks';
import { checkHost, useEndpoint } from '../with-worker';

const MAX_TRIALS = 1_000_000;

/** A task with the flags for it. Its samples are a group. */
interface Wanted {
  dir: string;
  name: string;
  upload?: string | undefined;
  flags: RunFlags;
  /** `file:line`, if it is a dataset's row. */
  where?: string;
  inputs?: Inputs | undefined;
}

/** The request of each sample, and a digest of what they share. */
interface Checked {
  specs: TrialSpec[];
  content: string;
}

/** The flags win over what a row says. */
async function rowsOf(file: string, flags: RunFlags, { tasksDir, dataDir }: Settings): Promise<Wanted[]> {
  const { known } = new Shelf(dataDir);
  const rows = (await readDataset(file, flags.fromRow)).slice(0, flags.limit);
  for (const key of new Set(rows.flatMap(({ unused = [] }) => unused)))
    console.error(`The rows' "${key}" is not used. To use it, add --from-row ${key}.`);
  const home = tasksDir ?? dirname(resolve(file));
  const wantedBy = (row: Row): Wanted => ({
    dir: flags.url === undefined ? taskDirFor(row, home) : row.task,
    upload: flags.url !== undefined && isTaskDir(join(home, row.task)) ? join(home, row.task) : undefined,
    name: row.task,
    flags: { ...flags, agent: flags.agent ?? agentFor(row, known), tool: flags.tool ?? row.tool_selection },
    where: row.where,
    inputs: row.inputs,
  });
  // Rows that ask for the same are one object, which is checked once.
  const alike = new Map<string, Wanted>();
  return rows.map((row) =>
    row.inputs
      ? wantedBy(row)
      : remembered(alike, JSON.stringify([row.task, row.agent, row.tool_selection]), () => wantedBy(row)),
  );
}

function jobsFor(wanted: Wanted[], recording: Recording | undefined, settings: Settings): Job[] {
  const venue = venueOf(settings);
  const tasks = new Map<string, Task>();
  const check = ({ dir, name, flags, where, inputs }: Wanted): Checked => {
    try {
      // A deployment checks its own tasks, and this machine need not have them.
      const task = flags.url === undefined ? remembered(tasks, dir, () => loadTask(dir)) : undefined;
      const own = hasPolicy(flags.agent ?? 'bash') ? flags : { ...flags, baseUrl: undefined };
      const spec = parseTrialRequest(
        { ...requestFrom(own, name, recording), ...inputs },
        { replay: recording !== undefined },
      );
      if (task) {
        assertRunnable(task, underConfig(spec, settings.pool.agent_config), venue);
        checkSelection(spec, task.environment.mcpServers.length > 0 ? undefined : settings.pool);
      }
      const specs = Array.from({ length: flags.samples }, (_, index) => withOwnSeed(spec, index));
      return { specs, content: digestOf([dir, withoutLaterDefaults(spec)]) };
    } catch (error) {
      throw where !== undefined && error instanceof InputError
        ? new InputError(`${where}: ${error.message}`)
        : error;
    }
  };
  const [checked, repeats] = [new Map<Wanted, Checked>(), new Map<string, number>()];
  const jobs = wanted.flatMap((each) => {
    const { specs, content } = remembered(checked, each, () => check(each));
    // By content and not by line, so that a run goes on after rows were added or moved.
    repeats.set(content, (repeats.get(content) ?? 0) + 1);
    const row = `${content} ${repeats.get(content)}`;
    return specs.map((spec) => ({ taskDir: each.dir, upload: each.upload, spec, recording, row }));
  });
  warnOfGaps([...tasks.values()], venue);
  return jobs;
}

/** A dataset's run is named after its files and settings, so the same command finds it again. */
function identityOf(
  datasets: string[],
  flags: RunFlags,
  recording: Recording | undefined,
  { pool, timeouts, imagesDir, pidsLimit }: Settings,
): RunIdentity {
  const settings_sha256 = digestOf([
    withoutLaterDefaults(requestFrom(flags, '', recording)),
    recording,
    [pool.sandbox, imagesDir, pidsLimit],
    pool.agent_config,
    [...readRegistry(pool.tools_file).values()].map(({ entry }) => entry),
    timeouts.agent_timeout_sec,
    ...(flags.url === undefined ? [] : [flags.url]),
    ...(flags.fromRow ? [flags.fromRow.toSorted()] : []),
  ]);
  const [first] = datasets;
  if (flags.name !== undefined) return { name: flags.name, settings_sha256 };
  if (first === undefined) return newRun(settings_sha256);
  const digest = digestOf([datasets.map((file) => resolve(file)), settings_sha256]);
  return { name: `${slug(parse(first).name)}-${digest.slice(0, 8)}`, settings_sha256 };
}

export async function main(args: string[], commandFlags: unknown): Promise<number> {
  const parsed = parseFlags(runSchema, commandFlags);
  const given = { ...parsed, agent: parsed.agent ?? (parsed.agentCommand && 'program') };
  const settings = readSettings(commandFlags, { waiting: false });
  const flags = withConfigModel(given, settings);
  const datasets = [...new Set(args.filter(isDataset))];
  const named = args.filter((arg) => !datasets.includes(arg));
  if (flags.fromRow && datasets.length === 0)
    throw new InputError('--from-row is for a dataset. Give a JSONL file, or leave it out.');
  if (flags.url !== undefined) refuseHostFlags(commandFlags);
  const folders =
    flags.url === undefined
      ? taskDirsFrom(named, settings).map((dir): Wanted => ({ dir, name: basename(dir), flags }))
      : named.flatMap((arg): Wanted[] =>
          existsSync(arg)
            ? findTaskDirs(arg).map((upload) => ({
                dir: basename(upload),
                name: basename(upload),
                upload,
                flags,
              }))
            : [{ dir: arg, name: arg, flags }],
        );
  const rows = await Promise.all(datasets.map((file) => rowsOf(file, flags, settings)));
  const wanted = [...folders, ...rows.flat()].slice(0, flags.limit);
  const agents = [...new Set(wanted.map((task) => task.flags.agent ?? 'bash'))];
  const shelf = new Shelf(settings.dataDir);
  for (const name of agents) if (name !== 'program' && flags.url === undefined) shelf.programFor({ name });
  for (const agent of agents.some(hasPolicy) ? agents.filter(hasPolicy) : agents)
    checkPolicyFlags({ ...flags, agent });
  if (wanted.length * flags.samples > MAX_TRIALS)
    throw new InputError(`That is more than ${MAX_TRIALS} trials. Lower -k.`);
  const recording = flags.replay === undefined ? undefined : await readRecording(flags.replay);

  const jobs = jobsFor(wanted, recording, settings);
  const run = { ...identityOf(datasets, flags, recording, settings), isPartial: flags.limit !== undefined };
  if (flags.url === undefined) await checkHost(settings);
  if (flags.url === undefined && flags.baseUrl !== undefined) await useEndpoint(flags.baseUrl, settings);
  const { exitCode, results } = await runBatch(jobs, settings, flags.json, run, flags.url);
  if (results.filter(({ status }) => status === 'scored').length < jobs.length) {
    const again =
      datasets.length > 0 || flags.name !== undefined
        ? 'The same command'
        : `The same command with --name ${run.name}`;
    console.error(`${again} keeps the scored trials and runs the others.`);
  }
  if (results.length > 1) console.error(`"trialflow report ${run.name}" writes a page on this run.`);
  return exitCode;
}
