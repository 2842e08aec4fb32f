/** From a workspace's snapshots to the trees that are verified. */
import { findBlocks, keepOnly, rankBlocks, type Block } from '../../core/credit/blocks';
import { endOf, type StepSnapshots } from '../../core/credit/snapshots';
import { isCachePath, isStrictTestPath, testPathRule, type PathRule } from '../../core/credit/test-paths';
import type { CreditSpec, TrialSpec } from '../../core/request';
import { asUnavailable } from './scripts';
import type { Workspace } from './workspace';

export interface Plan {
  blocks: Block[];
  /** Its task step's final tree without one block, for each block to judge. The selected block is first. */
  counterfactuals: { idx: number; taskStep: number; without: { tree: string } | { unavailable: string } }[];
}

export class Planner {
  private readonly isTest: PathRule;

  constructor(
    private readonly workspace: Workspace,
    private readonly base: string,
    private readonly spec: Pick<TrialSpec, 'test_paths' | 'guards'>,
  ) {
    this.isTest = testPathRule(spec.test_paths);
  }

  async changedTests(tree: string): Promise<string[]> {
    return (await this.changedWork(tree)).filter(this.isTest);
  }

  /** What a verifier gets to see of `tree`. Any bytecode goes with the tests, since it can stand in for a source that is unchanged. */
  async graded(tree: string): Promise<string> {
    if (!this.spec.guards.drop_test_changes) return tree;
    const changed = await this.workspace.changedPaths(this.base, tree);
    const dropped = changed.filter((path) => this.isTest(path) || isCachePath(path));
    return dropped.length === 0 ? tree : this.workspace.revert(tree, this.base, dropped, `drop ${tree}`);
  }

  /** Each of the task's `steps` ends with its final tree. */
  async plan(credit: CreditSpec, key: string, steps: StepSnapshots[]): Promise<Plan> {
    const snapshots = steps.flat();
    const kept: string[][] = [];
    for (const step of credit.rule === 'net' ? steps : [])
      kept.push(await this.changedWork(endOf(step), step[0].tree));
    const blocks =
      credit.rule === 'net'
        ? findBlocks(keepOnly(new Set(kept.flat()), snapshots), this.isTest)
        : findBlocks(snapshots, isStrictTestPath);
    const judged = rankBlocks(blocks, key).slice(0, credit.blocks === 'all' ? credit.max_blocks : 1);
    const counterfactuals: Plan['counterfactuals'] = [];
    for (const { idx, end_step, tree_before, tree_after, paths } of judged) {
      const taskStep = steps.findIndex(([, ...later]) =>
        later.some(({ step, tree }) => step === end_step && tree === tree_after),
      );
      const without = await this.workspace
        .revert(endOf(steps[taskStep] ?? snapshots), tree_before, paths, `revert ${idx}`)
        .then(async (tree) => ({ tree: await this.graded(tree) }))
        .catch(asUnavailable);
      counterfactuals.push({ idx, taskStep, without });
    }
    return { blocks, counterfactuals };
  }

  private async changedWork(tree: string, base = this.base): Promise<string[]> {
    return (await this.workspace.changedPaths(base, tree)).filter((path) => !isCachePath(path));
  }
}
