/** From a workspace's snapshots to the trees that are verified. */
import { findBlocks, keepOnly, rankBlocks, type Block, type Snapshot } from '../../core/credit/blocks';
import { isCachePath, isStrictTestPath, testPathRule, type PathRule } from '../../core/credit/test-paths';
import type { CreditSpec, TrialSpec } from '../../core/request';
import { asUnavailable } from './scripts';
import type { Workspace } from './workspace';

export interface Plan {
  blocks: Block[];
  /** The final tree without one block, for each block to judge. The selected block is first. */
  counterfactuals: { idx: number; without: { tree: string } | { unavailable: string } }[];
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

  async plan(credit: CreditSpec, key: string, snapshots: Snapshot[], final: string): Promise<Plan> {
    const blocks =
      credit.rule === 'net'
        ? findBlocks(keepOnly(new Set(await this.changedWork(final)), snapshots), this.isTest)
        : findBlocks(snapshots, isStrictTestPath);
    const judged = rankBlocks(blocks, key).slice(0, credit.blocks === 'all' ? credit.max_blocks : 1);
    const counterfactuals: Plan['counterfactuals'] = [];
    for (const { idx, tree_before, paths } of judged) {
      const without = await this.workspace
        .revert(final, tree_before, paths, `revert ${idx}`)
        .then(async (tree) => ({ tree: await this.graded(tree) }))
        .catch(asUnavailable);
      counterfactuals.push({ idx, without });
    }
    return { blocks, counterfactuals };
  }

  private async changedWork(tree: string): Promise<string[]> {
    return (await this.workspace.changedPaths(this.base, tree)).filter((path) => !isCachePath(path));
  }
}
