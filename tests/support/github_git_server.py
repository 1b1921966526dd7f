"""`GitHubServer` with the routes of git's objects, and diffs as the bytes that git prints."""

import re

from tests.support.github_server import GitHubServer, Response, make_error_response


class GitHubGitServer(GitHubServer):
    is_tree_truncated = False

    def _get_diff(self, head, *args):
        return self._run_git_binary("diff", "-M", f"{self.base}...{head}", *args).decode(errors="replace")

    def _handle_get(self, path, query, accept):
        if path.startswith("git/trees/"):
            listing = self.repo.git("ls-tree", "-rlz", path.removeprefix("git/trees/"))
            entries = [
                {"mode": mode, "sha": sha, "size": int(size), "path": name}
                for mode, sha, size, name in re.findall(r"(\d+) blob (\w+) +(\d+)\t([^\0]+)", listing)
            ]
            is_truncated = self.is_tree_truncated
            return Response(200, {"tree": [] if is_truncated else entries, "truncated": is_truncated})
        if path.startswith("contents/") and not self.repo.git("ls-tree", query["ref"], "--", path[9:]):
            return make_error_response(404, "Not Found")
        answer = super()._handle_get(path, query, accept)
        if path == "pulls/7" and accept.endswith(".diff") and answer.status == 200:
            answer.body = self._run_git_binary("diff", "-M", f"{self.base}...{self.head}")
        return answer

    def _handle_graphql(self, query, variables):
        blobs = {
            alias: {"text": self._run_git_binary("cat-file", "blob", blob_id).decode(errors="replace")}
            for alias, blob_id in re.findall(r'(\w+): object\(oid: "(\w+)"\)', query)
        }
        return (
            Response(200, {"data": {"repository": blobs}})
            if blobs
            else super()._handle_graphql(query, variables)
        )
