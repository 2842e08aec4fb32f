import type { Block } from '../../core/credit/blocks';
import type { CreditBlock, PathList, TrialResult } from '../../core/result';
import { entriesOf } from '../../core/trajectory';
import { readJournal } from '../agent/journal';
import type { Host } from '../host';
import { isDiskFull } from '../housekeeping';
import { mainSandbox } from '../provision';
import { SandboxBrokenError } from '../sandbox/sandbox';
import type { StepContext } from '../steps';
import { FILE } from '../store/store';
import { Planner, type Plan } from './plan';
import { writeWork } from './stored-work';
import { asUnavailable, SnapshotTimeout, Workspace } from './workspace';

/** Paths listed in a result, for all its blocks and for its tests. Results pass through the workflow history. */
const MAX_LISTED_PATHS = 2000;
const PROMPT_MS = 2000;

/** A patch in the store, which turns tree `base` into `tree`. */
export interface PatchRef {
  file: string;
  base: string;
  tree: string;
}

export interface Unavailable {
  unavailable: string;
  /** The task never had a workspace, or the policy's work cannot be exported. Absent if the fault is ours. */
  blame?: 'task' | 'policy';
}

export interface CreditPlan {
  blocks: CreditBlock[];
  /** The final tree without one block, for each block to judge. The selected block is first. */
  counterfactuals: { idx: number; patch: PatchRef | Unavailable }[];
}

export interface Exported {
  /** The work to grade. */
  final: PatchRef;
  test_changes: TrialResult['test_changes'];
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

class Exporter {
  constructor(
    private readonly host: Host,
    private readonly context: StepContext,
    private readonly workspace: Workspace,
  ) {}

  async run(): Promise<Exported | Unavailable> {
    const { lease } = this.context;
    const entries = readJournal(lease);
    const taken = entriesOf(entries, 'snapshot').map(({ turn, data }) => ({ step: turn, ...data }));
    const snapshots = taken.filter((snapshot) => 'tree' in snapshot);
    const failure = taken.find((snapshot) => 'unavailable' in snapshot);
    const [base, latest] = [snapshots[0], snapshots.at(-1)];
    if (!base || !latest)
      return { unavailable: failure?.unavailable ?? 'no snapshot was taken', blame: 'task' };

    const { tree } = await this.workspace.snapshot('final', latest.tree, 'thorough');
    const work = await this.save(FILE.finalPatch, base.tree, tree);
    await writeWork(this.host.store, this.context, work);

    const { spec } = lease.data;
    const planner = new Planner(this.workspace, base.tree, spec);
    const graded = await planner.graded(tree);
    const exported: Exported = {
      final: graded === tree ? work : await this.save(FILE.gradedPatch, base.tree, graded),
      test_changes: {
        ...atMost(MAX_LISTED_PATHS, await planner.changedTests(tree)),
        dropped: graded !== tree,
      },
    };
    if (!spec.credit) return exported;
    if (failure) {
      const unavailable = `the snapshot after turn ${failure.step} failed: ${failure.unavailable}`;
      return { ...exported, credit: { unavailable } };
    }

    // Late writes, and those of a turn that was cut off before its snapshot, go to the last turn.
    const step = entriesOf(entries, 'reply').at(-1)?.turn ?? 0;
    const earlier = snapshots.filter((snapshot) => snapshot.step < step);
    const key = spec.credit.key ?? lease.id;
    try {
      const changed = await this.workspace.changedPaths((earlier.at(-1) ?? base).tree, tree);
      const plan = await planner.plan(spec.credit, key, [...earlier, { step, tree, changed }], tree);
      return { ...exported, credit: await this.savePlan(plan, base.tree) };
    } catch (error) {
      return { ...exported, credit: asUnavailable(error) };
    }
  }

  private async savePlan(plan: Plan, base: string): Promise<CreditPlan> {
    const counterfactuals: CreditPlan['counterfactuals'] = [];
    for (const { idx, without } of plan.counterfactuals) {
      const file = FILE.counterfactualPatch(idx);
      const patch =
        'tree' in without ? await this.save(file, base, without.tree).catch(asUnavailable) : without;
      counterfactuals.push({ idx, patch });
    }
    return { blocks: listed(plan.blocks), counterfactuals };
  }

  private async save(file: string, base: string, tree: string): Promise<PatchRef> {
    const patch = await this.workspace.patch(base, tree);
    this.context.assertCurrent();
    await this.host.store.put(this.context.lease.id, file, patch);
    return { file, base, tree };
  }
}

/** Copies the final and counterfactual patches to the store. It runs before any verifier, because verifiers change the sandbox. */
export async function exportPatches(host: Host, context: StepContext): Promise<Exported | Unavailable> {
  const sandbox = await mainSandbox(host, context.lease);
  try {
    return await new Exporter(host, context, new Workspace(sandbox, context)).run();
  } catch (error) {
    // The first snapshot worked, so what stops the last is the policy's work, unless the host is in trouble.
    if (error instanceof SandboxBrokenError) return { unavailable: error.detail, blame: 'policy' };
    const failure = asUnavailable(error);
    const probedAt = performance.now();
    if (await isDiskFull(sandbox, context)) return failure;
    // On a host that answers promptly, git hung on the work: a pipe named .gitignore, or an endless file.
    const isHostStalled = error instanceof SnapshotTimeout && performance.now() - probedAt > PROMPT_MS;
    return isHostStalled ? failure : { ...failure, blame: 'policy' };
  }
}
