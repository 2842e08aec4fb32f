import type { Block, Snapshot } from '../../core/credit/blocks';
import { endOf, snapshotsIn } from '../../core/credit/snapshots';
import { optionalExportMs } from '../../core/deadlines';
import { clip, messageOf } from '../../core/errors';
import type { CreditSpec } from '../../core/request';
import type { CreditBlock, PathList, TrialResult } from '../../core/result';
import { entriesOf, type Entry } from '../../core/trajectory';
import { FILE } from '../../store/store';
import { writeWork, type PatchRef } from '../../store/work';
import { SandboxBrokenError } from '../sandbox/sandbox';
import { withinStorage } from '../sandbox/storage';
import type { Task } from '../task/task';
import { saveFinalPatch } from '../workspace/final-patch';
import { savePatch } from '../workspace/patches';
import { Planner } from '../workspace/plan';
import { carriesRest, saveRest } from '../workspace/rest';
import { asUnavailable, Scripts } from '../workspace/scripts';
import { Workspace } from '../workspace/workspace';
import type { PhaseContext } from './context';
import { chargeToPolicy } from './evidence';
import { MAIN, mainSandbox, taskIn } from './sandboxes';
import { verifierLimitMs } from './verify/verifier';

export type { PatchRef };

/** Paths listed in a result, for all its blocks and for its tests. Results pass through the workflow history. */
const MAX_LISTED_PATHS = 2000;

/** Room for the patches and the archive that are made in the sandbox. A process that the agent left may be writing too. */
const SPARE_MB = 2048;

export interface Unavailable {
  unavailable: string;
  /** The task never had a workspace, or the policy's work cannot be exported. Absent if the fault is ours. */
  blame?: 'task' | 'policy';
  evidence?: string;
}

export interface CreditPlan {
  blocks: CreditBlock[];
  /** The work of its task step without one block, for each block to judge. The selected block is first. */
  counterfactuals: { idx: number; patch: PatchRef | Unavailable; taskStep?: number }[];
  /** For a task with several steps: the agent's work in each so far, without what their set-up and verifiers wrote. */
  steps?: PatchRef[];
}

export interface Exported {
  /** The work to grade. */
  final: PatchRef;
  test_changes: TrialResult['test_changes'];
  patch_omits?: TrialResult['patch_omits'];
  credit?: CreditPlan | Unavailable;
}

function atMost(count: number, paths: string[]): PathList {
  return {
    paths: paths.slice(0, count),
    ...(paths.length > count && { paths_omitted: paths.length - count }),
  };
}

function listed(blocks: Block[]): CreditBlock[] {
  return blocks.map(({ idx, start_step, end_step, paths, reason }) => ({
    idx,
    start_step,
    end_step,
    ...atMost(Math.ceil(MAX_LISTED_PATHS / blocks.length), paths),
    reason,
    delta: null,
  }));
}

/** What no reward depends on must leave the verifier its time. */
export const optionalEnd = (context: PhaseContext): number =>
  Date.now() + optionalExportMs(context.deadlineAt - Date.now(), verifierLimitMs(context));

class Exporter {
  constructor(
    private readonly context: PhaseContext,
    private readonly task: Task,
    private readonly workspace: Workspace,
    private readonly base: string,
    private readonly entries: Entry[],
  ) {}

  async run(): Promise<Exported> {
    const { context, workspace, base } = this;
    const { spec, pinned, store, trialId } = context;
    const { patch, omitted } = await saveFinalPatch(workspace, context, base, {
      memoryMb: this.task.environment.memoryMb,
      carriesRest: carriesRest(spec),
    });
    const { tree, before } = patch;
    const patched = new Set(await workspace.changedPaths(base, tree));
    const beyond = carriesRest(spec)
      ? await saveRest(workspace.scripts, context, patched, this.task.agent.user).catch(asUnavailable)
      : undefined;
    const why = beyond && 'unavailable' in beyond ? beyond.unavailable : undefined;
    // The patch alone is then graded, unless the host is the cause.
    if (why !== undefined)
      await chargeToPolicy(
        workspace.scripts.sandbox,
        { task: this.task, context },
        new SandboxBrokenError(why, true),
      );
    const { rest, omitted: unpacked = [] } = beyond && 'omitted' in beyond ? beyond : {};
    const { task, verify, test_paths, guards } = spec;
    const task_dir = pinned?.dir ?? context.task_dir;
    await writeWork(store, trialId, {
      ...{ version: 1, task, task_dir, verify, test_paths, guards },
      ...{ base, tree, before, rest },
    });

    const planner = new Planner(workspace, base, spec);
    const [graded, tests] = [await planner.graded(tree), await planner.changedTests(tree)];
    const omits = [...new Set([...omitted, ...unpacked])];
    return {
      final: graded === tree ? { ...patch, rest } : await this.save(workspace, FILE.gradedPatch, graded),
      test_changes: { ...atMost(MAX_LISTED_PATHS, tests), dropped: graded !== tree && tests.length > 0 },
      ...((omits.length > 0 || why !== undefined) && {
        patch_omits: {
          ...atMost(MAX_LISTED_PATHS / 10, omits),
          ...(why !== undefined && { rest_lost: why }),
        },
      }),
      ...(spec.credit && { credit: await this.planCredit(spec.credit, tree).catch(this.asLostCredit) }),
    };
  }

  private async planCredit(credit: CreditSpec, tree: string): Promise<CreditPlan | Unavailable> {
    const { context, base, entries } = this;
    // Late writes, and those of a turn that was cut off before its snapshot, go to the last turn.
    const step = entries.findLast(({ type }) => ['reply', 'command', 'tool'].includes(type))?.turn ?? 0;
    const steps = snapshotsIn(entries, step);
    if ('unavailable' in steps) return steps;

    const workspace = this.workspace.on({ forCredit: true, endsAt: optionalEnd(context) });
    const last: Snapshot[] = steps.at(-1) ?? [];
    last.push({ step, tree, changed: await workspace.changedPaths(endOf(last), tree) });
    const plan = await new Planner(workspace, base, context.spec).plan(
      credit,
      credit.key ?? context.trialId,
      steps,
    );
    const counterfactuals: CreditPlan['counterfactuals'] = [];
    for (const { idx, taskStep, without } of plan.counterfactuals) {
      const [file, from] = [FILE.counterfactualPatch(idx), steps[taskStep]?.[0].tree];
      const patch =
        'tree' in without
          ? await this.save(workspace, file, without.tree, from).catch(asUnavailable)
          : without;
      counterfactuals.push({ idx, patch, ...(taskStep > 0 && { taskStep }) });
    }
    if (!context.timeouts.steps?.[1]) return { blocks: listed(plan.blocks), counterfactuals };
    const work: PatchRef[] = [];
    for (const [at, each] of steps.entries())
      work.push(await this.save(workspace, FILE.stepPatch(at), endOf(each), each[0].tree));
    return { blocks: listed(plan.blocks), counterfactuals, steps: work };
  }

  /** The work is in the store by now, so nothing that goes wrong may cost more than the credit. */
  private readonly asLostCredit = (error: unknown): Unavailable => {
    this.context.assertCurrent();
    return { unavailable: clip(messageOf(error), 500) };
  };

  private save({ scripts }: Workspace, file: string, tree: string, base = this.base): Promise<PatchRef> {
    return savePatch(scripts, this.context, { file, base, tree });
  }
}

/** Copies the final and counterfactual patches to the store. It runs before any verifier, because verifiers change the sandbox. */
export async function exportPatches(context: PhaseContext): Promise<Exported | Unavailable> {
  const entries = context.readJournal();
  const start = entriesOf(entries, 'snapshot')[0]?.data ?? {
    unavailable: 'no snapshot was taken',
  };
  if ('unavailable' in start) return { ...start, blame: 'task' };
  const [sandbox, task] = [await mainSandbox(context), taskIn(context, MAIN)];
  const terms = context.spec.verify === 'task' ? { endsAt: optionalEnd(context) } : {};
  const storage = {
    storageMb: task.environment.storageMb,
    spareMb: SPARE_MB,
    during: 'after the agent ended',
  };
  try {
    return await withinStorage(sandbox, storage, context.signal, (signal) => {
      const workspace = new Workspace(new Scripts(sandbox, { ...context, signal }, terms));
      return new Exporter(context, task, workspace, start.tree, entries).run();
    });
  } catch (error) {
    // The first snapshot worked, so what stops the last is the policy's work, unless the host is in trouble.
    const broken =
      error instanceof SandboxBrokenError
        ? error
        : new SandboxBrokenError(asUnavailable(error).unavailable, true);
    const evidence = await chargeToPolicy(sandbox, { task, context }, broken);
    return { unavailable: broken.detail, blame: 'policy', evidence };
  }
}
